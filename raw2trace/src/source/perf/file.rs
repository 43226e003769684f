//! The container: a `perf.data` file's attributes, features and records, from a file or a pipe.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use ptrec_raw::perf::{Fields, Framed, Layout};
use rustc_hash::FxHashMap;
use zstd::stream::raw::{Decoder, Operation};

pub const MAGIC: &[u8; 8] = b"PERFILE2";
const PIPE_HEADER_LENGTH: u64 = 16;
/// Real records compress about tenfold.
const LARGEST_EXPANSION: usize = 500;

// The kinds of record that perf adds to the kernel's.
const ATTRIBUTES: u32 = 64;
const TRACING_DATA: u32 = 66;
pub const BUILD_ID: u32 = 67;
pub const ID_INDEX: u32 = 69;
pub const AUXTRACE_INFO: u32 = 70;
pub const AUXTRACE: u32 = 71;
const FEATURE: u32 = 80;
const COMPRESSED: u32 = 81;
const COMPRESSED_WITH_LENGTH: u32 = 83;

/// The parts of `struct perf_event_attr` that we use.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attributes {
    pub kind: u32,
    pub config: u64,
    pub is_inherited: bool,
    pub excludes_user: bool,
    pub excludes_kernel: bool,
    pub layout: Layout,
}

impl Attributes {
    fn parse(bytes: &[u8]) -> Self {
        // Older kernels have fewer fields.
        let word = |offset: usize| Fields(bytes).skip(offset).and_then(Fields::u64).unwrap_or(0);
        let flag = |bit: u32| word(40) >> bit & 1 == 1;
        let layout = Layout {
            sample_type: word(24),
            sample_id_all: flag(18),
            read_format: word(32),
            branch_sample_type: word(72),
            sample_regs_user: word(80),
            sample_regs_intr: word(96),
        };
        Self {
            kind: word(0) as u32,
            config: word(8),
            is_inherited: flag(1),
            excludes_user: flag(4),
            excludes_kernel: flag(5),
            layout,
        }
    }
}

/// All of a file but its records.
#[derive(Default)]
pub struct Description<'a> {
    pub events: Vec<Attributes>,
    event_of_id: FxHashMap<u64, usize>,
    pub features: BTreeMap<u64, Fields<'a>>,
    pub is_cut_short: bool,
}

impl<'a> Description<'a> {
    pub fn layout_of(&self, record: &Framed) -> Layout {
        let first = self.events.first().map(|event| event.layout).unwrap_or_default();
        let event =
            record.identifier().filter(|_| first.has_identifier()).and_then(|id| self.event_of_id.get(&id));
        event.map_or(first, |event| self.events[*event].layout)
    }

    pub fn event_with_id(&self, id: u64) -> Option<&Attributes> {
        self.event_of_id.get(&id).map(|event| &self.events[*event])
    }

    /// A feature that is one string.
    pub fn text(&self, feature: u64) -> Option<String> {
        Some(String::from_utf8_lossy(string(&mut self.features.get(&feature)?.clone())?).into_owned())
    }

    fn add_event(&mut self, attributes: &[u8], mut ids: Fields) {
        self.event_of_id.extend(std::iter::from_fn(|| ids.u64()).map(|id| (id, self.events.len())));
        self.events.push(Attributes::parse(attributes));
    }

    /// Reads the header, and gives where the records are.
    fn read_header(&mut self, file: &'a [u8]) -> Option<Range<usize>> {
        let section = |[offset, size]: [u64; 2]| Fields(file.get(offset.try_into().ok()?..)?).items(size, 1);
        let mut header = Fields(file.get(MAGIC.len()..)?);
        if header.u64()? == PIPE_HEADER_LENGTH {
            return Some(PIPE_HEADER_LENGTH as usize..file.len());
        }
        let (entry_length, mut entries) = (header.u64()?, Fields(section(header.words()?)?));
        while let Some((attributes, ids)) =
            entries.items(entry_length, 1).and_then(<[u8]>::split_last_chunk::<16>)
        {
            let ids = section(Fields(ids).words()?)?;
            // Each event has ids of its own, so there cannot be more than the file holds.
            (8 * self.event_of_id.len() + ids.len() <= file.len() && self.events.len() < 1 << 16)
                .then_some(())?;
            self.add_event(attributes, Fields(ids));
        }
        let ([start, size], bits) = (header.words()?, header.skip(16)?.u64()?);
        // perf fills in the size when it ends.
        let Some(records) = section([start, size]).filter(|records| !records.is_empty()) else {
            self.is_cut_short = true;
            return Some(file.len().min(start.try_into().ok()?)..file.len());
        };
        let end = start as usize + records.len();
        let mut table = Fields(&file[end..]);
        for feature in (0..64).filter(|feature| bits >> feature & 1 == 1) {
            match table.words().and_then(section) {
                Some(content) => _ = self.features.insert(feature, Fields(content)),
                None => self.is_cut_short = true,
            }
        }
        Some(start as usize..end)
    }
}

/// A length, and a string padded to that.
pub fn string<'a>(fields: &mut Fields<'a>) -> Option<&'a [u8]> {
    let length = fields.u32()?;
    Some(Fields(fields.items(length.into(), 1)?).text())
}

/// Gives each record to `visit`, with the place in the file of the packets that follow it, if any do.
pub fn read<'a>(
    file: &'a [u8],
    mut visit: impl FnMut(&Description, Framed, Range<usize>),
) -> Result<Description<'a>> {
    ensure!(file.starts_with(MAGIC), "it is no perf.data file; for a file of bare PT packets, use --pt");
    let mut description = Description::default();
    let place = description.read_header(file).context("its header is damaged or cut short")?;
    let (mut rest, mut unpacker) = (Fields(&file[place.clone()]), Unpacker::new(file.len())?);
    while let Some(record) = rest.record() {
        let (mut fields, start) = (Fields(record.content), place.end - rest.0.len());
        let following = match record.kind {
            AUXTRACE => fields.u64(),
            TRACING_DATA => fields.u32().map(|length| u64::from(length).next_multiple_of(8)),
            _ => None,
        };
        let length = following.map_or(0, |length| length.min(rest.0.len() as u64));
        description.is_cut_short |= following.is_some_and(|following| length < following);
        rest.items(length, 1);
        match record.kind {
            ATTRIBUTES => {
                let length = Fields(record.content).skip(4).and_then(Fields::u32).unwrap_or(0);
                if let Some(attributes) = fields.items(length.into(), 1) {
                    description.add_event(attributes, fields);
                }
            }
            FEATURE => description.features.extend(fields.u64().map(|feature| (feature, fields))),
            COMPRESSED | COMPRESSED_WITH_LENGTH => {
                let packed = if record.kind == COMPRESSED { Some(record.content) } else { fields.counted(1) };
                unpacker.add(packed.unwrap_or_default(), |record| visit(&description, record, 0..0))?;
            }
            _ => visit(&description, record, start..start + length as usize),
        }
    }
    description.is_cut_short |= !rest.0.is_empty();
    Ok(description)
}

/// Compressed records are one zstd stream, cut anywhere.
struct Unpacker {
    decoder: Decoder<'static>,
    buffer: Vec<u8>,
    waiting: usize,
    allowance: usize,
}

impl Unpacker {
    fn new(file_length: usize) -> Result<Self> {
        let allowance = file_length.saturating_mul(LARGEST_EXPANSION);
        Ok(Self { decoder: Decoder::new()?, buffer: vec![0; 1 << 18], waiting: 0, allowance })
    }

    fn add(&mut self, mut packed: &[u8], mut visit: impl FnMut(Framed)) -> Result<()> {
        loop {
            let status = self.decoder.run_on_buffers(packed, &mut self.buffer[self.waiting..]);
            let status = status.context("its compressed records are damaged")?;
            if (status.bytes_read, status.bytes_written) == (0, 0) {
                ensure!(packed.is_empty(), "its compressed records are damaged");
                return Ok(());
            }
            let Some(allowance) = self.allowance.checked_sub(status.bytes_written) else {
                bail!("its records expand to more than {LARGEST_EXPANSION} times its size");
            };
            let filled = self.waiting + status.bytes_written;
            let mut rest = Fields(&self.buffer[..filled]);
            std::iter::from_fn(|| rest.record()).for_each(&mut visit);
            (packed, self.waiting, self.allowance) = (&packed[status.bytes_read..], rest.0.len(), allowance);
            self.buffer.copy_within(filled - self.waiting..filled, 0);
        }
    }
}
