//! All the tables of one module, from its own file or from a separate debug file.

use object::{Object, ObjectSegment};
use ptrec_trace::symbols::{LinkAddress, Segment, Source, Symbols};

use crate::{functions, kernel, lines, stubs};

/// The tables of an ELF file, from these bytes alone. `ran` holds the file offsets of code that ran.
pub fn from_elf(elf: &[u8], ran: &[u64]) -> Symbols {
    let Ok(file) = object::File::parse(elf) else { return Symbols::default() };
    let segments = file.segments().map(|segment| {
        let (offset, size) = segment.file_range();
        Segment { offset, size, address: LinkAddress(segment.address()) }
    });
    let mut symbols = Symbols::default();
    symbols.build_id = file.build_id().ok().flatten().unwrap_or_default().to_vec();
    symbols.debug_link = file.gnu_debuglink().ok().flatten().map(|(name, crc)| (name.to_vec(), crc));
    symbols.entry = LinkAddress(file.entry());
    symbols.segments = segments.collect();
    symbols.functions = stubs::find(&file);
    symbols.functions.extend(functions::from_unwind_table(&file));
    functions::add_names(&mut symbols, &file);
    symbols.source =
        lines::read(&symbols, &file, None, ran.iter().map(|&offset| symbols.link_address(offset)));
    symbols
}

/// A separate file with a module's symbol table and debug information.
pub struct DebugFile<'a>(object::File<'a>);

impl<'a> DebugFile<'a> {
    /// `None` if the bytes are no ELF file.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        object::File::parse(bytes).ok().map(Self)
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
        functions::add_names(symbols, &self.0);
    }

    /// Its lines, which take far longer to read than its names. `ran` holds addresses of code that ran.
    pub fn source(&self, symbols: &Symbols, supplement: Option<&Self>, ran: &[LinkAddress]) -> Source {
        lines::read(symbols, &self.0, supplement.map(|file| &file.0), ran.iter().copied())
    }

    /// As a `vmlinux`, its lines for the kernel's functions in `symbols`, at the addresses where those ran.
    pub fn kernel_source(&self, symbols: &Symbols) -> Source {
        let slide = kernel::slide(symbols, &self.0);
        slide.map(|slide| lines::read_with_slide(symbols, &self.0, slide)).unwrap_or_default()
    }
}
