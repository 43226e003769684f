//! Lines and inlined calls, from DWARF.

use std::borrow::Cow;

use addr2line::gimli::{DwarfSections, EndianSlice, LittleEndian, SectionId};
use addr2line::{Context, Location};
use iced_x86::{Decoder, DecoderOptions, FlowControl};
use object::{Object, ObjectSection, ObjectSegment, ReadRef};
use ptrec_trace::symbols::{InlinedCall, Line, LinkAddress, Position, Source, Symbols};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::bytes::{ElfBytes, File};

/// Real debug information compresses about fivefold. A section that claims far more is not unpacked.
const LARGEST_COMPRESSION_RATIO: u64 = 200;

type Reader<'a> = EndianSlice<'a, LittleEndian>;
type Sections<'a> = DwarfSections<Cow<'a, [u8]>>;

/// The lines of all functions. Inlined calls are slow to look up, so only the functions that `ran` get them.
pub(super) fn read(
    symbols: &Symbols,
    file: &File,
    bytes: ElfBytes,
    supplement: Option<&File>,
    ran: impl Iterator<Item = LinkAddress>,
) -> Source {
    let own = sections(file);
    let shared = supplement.map(sections);
    let Some(context) = context(file, &own, shared.as_ref()) else { return Source::default() };
    let Ok(rows) = context.find_location_range(0, u64::MAX) else { return Source::default() };

    let functions_that_ran: FxHashSet<usize> =
        ran.filter_map(|address| symbols.function_at(address)).collect();
    let mut builder = Builder::default();
    for (address, size, location) in rows {
        let start = LinkAddress(address);
        // Code that the linker dropped keeps its lines, at addresses outside every function.
        if let Some(function) = symbols.function_at(start)
            && let Some(position) = builder.position(&location)
            && let Ok(size @ 1..) = u32::try_from(size)
        {
            let has_run = functions_that_ran.contains(&function);
            let inlined = has_run.then(|| builder.inlined_calls(&context, start)).flatten();
            builder.source.lines.push(Line { start, size, position, inlined });
        }
    }
    let mut source = builder.finish();
    source.branches = conditional_branches(symbols, &source, file, bytes);
    source
}

/// The lines of the functions in `symbols`, which lie `slide` above their addresses in the file.
///
/// A kernel has millions of lines, so only these functions' are read. Its branches are left out, because it patches
/// them at boot.
pub(super) fn read_with_slide(symbols: &Symbols, file: &File, slide: u64) -> Source {
    let own = sections(file);
    let Some(context) = context(file, &own, None) else { return Source::default() };
    let mut builder = Builder::default();
    for function in &symbols.functions {
        let (first, end) = (function.start.0.wrapping_sub(slide), function.end().0.wrapping_sub(slide));
        for (address, size, location) in context.find_location_range(first, end).into_iter().flatten() {
            if let Some(position) = builder.position(&location)
                && let Ok(size @ 1..) = u32::try_from(size)
            {
                let inlined = builder.inlined_calls(&context, LinkAddress(address));
                let start = LinkAddress(address.wrapping_add(slide));
                builder.source.lines.push(Line { start, size, position, inlined });
            }
        }
    }
    builder.finish()
}

/// `None` if the file has no lines.
fn context<'a>(file: &File, own: &'a Sections, shared: Option<&'a Sections>) -> Option<Context<Reader<'a>>> {
    file.section_by_name(".debug_line")?;
    Context::from_dwarf(own.borrow_with_sup(shared, |section| Reader::new(section, LittleEndian))).ok()
}

fn sections<'a>(file: &File<'a>) -> Sections<'a> {
    let content = |id: SectionId| {
        // Variables' locations are the largest part, and of no use here.
        let is_needed = !matches!(id, SectionId::DebugLoc | SectionId::DebugLocLists);
        let stored = file.section_by_name(id.name()).filter(|_| is_needed)?.compressed_data().ok()?;
        let is_plausible = stored.uncompressed_size / LARGEST_COMPRESSION_RATIO <= stored.data.len() as u64;
        is_plausible.then(|| stored.decompress().ok())?
    };
    let Ok(sections) =
        DwarfSections::load::<_, std::convert::Infallible>(|id| Ok(content(id).unwrap_or_default()));
    sections
}

/// Stores each file and each inlined call once.
#[derive(Default)]
struct Builder<'a> {
    source: Source,
    files: FxHashMap<&'a str, u32>,
    calls: FxHashMap<InlinedCall, u32>,
}

impl<'a> Builder<'a> {
    fn finish(mut self) -> Source {
        self.source.lines.sort_by_key(|line| line.start);
        self.source.lines.dedup_by_key(|line| line.start);
        self.source
    }

    fn position(&mut self, location: &Location<'a>) -> Option<Position> {
        let (path, line) = (location.file?, location.line?);
        let file = *self.files.entry(path).or_insert_with(|| {
            self.source.files.push(path.to_owned());
            self.source.files.len() as u32 - 1
        });
        Some(Position { file, line })
    }

    /// The innermost of the inlined calls that hold an address.
    fn inlined_calls(&mut self, context: &'a Context<Reader>, address: LinkAddress) -> Option<u32> {
        let mut found = context.find_frames(address.0).skip_all_loads().ok()?;
        let frames: Vec<_> = std::iter::from_fn(|| found.next().ok()?).collect();
        let mut caller = None;
        // Frames come innermost first. Each has its own function, and the next has the line that called it.
        for pair in frames.windows(2).rev() {
            let name = pair[0].function.as_ref().and_then(|function| function.raw_name().ok());
            let position = pair[1].location.as_ref().and_then(|location| self.position(location));
            let call = InlinedCall { name: name.unwrap_or_default().into_owned(), position, caller };
            caller = Some(*self.calls.entry(call).or_insert_with_key(|call| {
                self.source.inlined.push(call.clone());
                self.source.inlined.len() as u32 - 1
            }));
        }
        caller
    }
}

/// Coverage needs the branches that never ran too, and only the file has those.
fn conditional_branches(
    symbols: &Symbols,
    source: &Source,
    file: &File,
    bytes: ElfBytes,
) -> Vec<LinkAddress> {
    let bitness = if file.is_64() { 64 } else { 32 };
    let mut branches = Vec::new();
    for function in symbols.functions.iter().filter(|function| source.line_at(function.start).is_some()) {
        let start = function.start.0;
        let code = file.segments().find_map(|segment| {
            let (offset, size) = segment.file_range();
            let within = start.checked_sub(segment.address())?;
            within.checked_add(function.size).filter(|&end| end <= size)?;
            bytes.read_bytes_at(offset.checked_add(within)?, function.size).ok()
        });
        let instructions = Decoder::with_ip(bitness, code.unwrap_or_default(), start, DecoderOptions::NONE);
        let conditional =
            instructions.into_iter().filter(|i| i.flow_control() == FlowControl::ConditionalBranch);
        branches.extend(conditional.map(|branch| LinkAddress(branch.ip())));
    }
    branches
}
