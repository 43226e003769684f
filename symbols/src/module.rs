//! All the tables of one module, from its own file or from a separate debug file.

use std::borrow::Cow;

use object::{Object, ObjectSegment};
use ptrec_trace::symbols::{LinkAddress, Segment, Source, Symbols};

use crate::bytes::{ElfBytes, File};
use crate::functions::Candidate;
use crate::{functions, kernel, lines, stubs};

/// A file's tables, with the names of its functions apart, since those still lie in the file.
#[derive(Default)]
pub struct ElfSymbols<'a> {
    /// Its functions' names are empty.
    pub symbols: Symbols,
    /// One for each function.
    pub names: Vec<Cow<'a, str>>,
}

/// The tables of an ELF file, from these bytes alone. `ran` holds the file offsets of code that ran.
pub fn from_elf<'a>(elf: ElfBytes<'a>, ran: &[u64]) -> ElfSymbols<'a> {
    let Ok(file) = File::parse(elf) else { return ElfSymbols::default() };
    let segments = file.segments().map(|segment| {
        let (offset, size) = segment.file_range();
        Segment { offset, size, address: LinkAddress(segment.address()) }
    });
    let mut symbols = Symbols::default();
    symbols.build_id = file.build_id().ok().flatten().unwrap_or_default().to_vec();
    symbols.debug_link = file.gnu_debuglink().ok().flatten().map(|(name, crc)| (name.to_vec(), crc));
    symbols.entry = LinkAddress(file.entry());
    symbols.segments = segments.collect();
    let mut known = functions::from_unwind_table(&file);
    known.extend(stubs::find(&file).into_iter().map(Candidate::from));
    let functions = functions::add_names(known, &mut symbols.aliases, &file);
    symbols.functions = functions.iter().map(|function| function.with_name(String::new())).collect();
    let names = functions.into_iter().map(|function| function.name).collect();
    symbols.source =
        lines::read(&symbols, &file, elf, None, ran.iter().map(|&offset| symbols.link_address(offset)));
    ElfSymbols { symbols, names }
}

/// A separate file with a module's symbol table and debug information.
pub struct DebugFile<'a>(File<'a>, ElfBytes<'a>);

impl<'a> DebugFile<'a> {
    /// `None` if the bytes are no ELF file.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let bytes = ElfBytes::whole(bytes);
        File::parse(bytes).ok().map(|file| Self(file, bytes))
    }

    /// The build-id of the module that it describes, or nothing.
    pub fn build_id(&self) -> &'a [u8] {
        self.0.build_id().ok().flatten().unwrap_or_default()
    }

    /// The path and build-id of a further file, with debug information that several modules share.
    pub fn supplement(&self) -> Option<(&'a [u8], &'a [u8])> {
        self.0.gnu_debugaltlink().ok().flatten()
    }

    /// Adds the names in its symbol table.
    pub fn add_names(&self, symbols: &mut Symbols) {
        let known = symbols.functions.drain(..).map(Candidate::from).collect();
        let functions = functions::add_names(known, &mut symbols.aliases, &self.0).into_iter();
        symbols.functions.extend(functions.map(|it| it.with_name(it.name.to_string())));
    }

    /// Its lines, which take far longer to read than its names. `ran` holds addresses of code that ran.
    pub fn source(&self, symbols: &Symbols, supplement: Option<&Self>, ran: &[LinkAddress]) -> Source {
        lines::read(symbols, &self.0, self.1, supplement.map(|file| &file.0), ran.iter().copied())
    }

    /// As a `vmlinux`, its lines for the kernel's functions in `symbols`, at the addresses where those ran.
    pub fn kernel_source(&self, symbols: &Symbols) -> Source {
        let slide = kernel::slide(symbols, &self.0);
        slide.map(|slide| lines::read_with_slide(symbols, &self.0, slide)).unwrap_or_default()
    }
}
