//! The container: a `perf.data` file's attributes, features and records.
//!
//! A file has a header that says where these three are. perf cannot go back in a pipe, so there the attributes and
//! features come as records too. Both forms are read here. Every length is checked, since the file may be anybody's.

use std::collections::BTreeMap;
use std::mem::offset_of;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use ptrec_raw::perf::bindings::perf_event_attr;
use ptrec_raw::perf::{Fields, RawRecord, RecordFormat};
use rustc_hash::FxHashMap;
use zstd::stream::raw::{Decoder, Operation};

use super::abi::{
    MAGIC, PERF_RECORD_AUXTRACE, PERF_RECORD_COMPRESSED, PERF_RECORD_COMPRESSED2, PERF_RECORD_HEADER_ATTR,
    PERF_RECORD_HEADER_FEATURE, PERF_RECORD_HEADER_TRACING_DATA, attr_flag,
};

/// What perf writes to a pipe has only the magic and this length for a header.
const PIPE_HEADER_LENGTH: u64 = 16;
/// Real records compress about tenfold. The limit keeps a small file from taking any amount of time and memory.
const LARGEST_EXPANSION: usize = 500;
const MOST_EVENTS: usize = 1 << 16;
/// A record has at most 64 KiB, so this has room for a partial one and several more.
const DECOMPRESSED_LENGTH: usize = 1 << 18;

/// The parts of `struct perf_event_attr` that we use.
#[derive(Clone, Copy, Debug, Default)]
pub struct EventAttr {
    pub kind: u32,
    pub config: u64,
    pub is_inherited: bool,
    pub excludes_user: bool,
    pub excludes_kernel: bool,
    pub layout: RecordFormat,
}

impl EventAttr {
    fn parse(bytes: &[u8]) -> Self {
        // Older kernels have fewer fields.
        let word = |offset: usize| Fields(bytes).skip(offset).and_then(Fields::u64).unwrap_or(0);
        // The word of flags follows `read_format`.
        let flags = word(offset_of!(perf_event_attr, read_format) + size_of::<u64>());
        let flag = |flag: u64| flags & flag != 0;
        let layout = RecordFormat {
            sample_type: word(offset_of!(perf_event_attr, sample_type)),
            sample_id_all: flag(attr_flag::SAMPLE_ID_ALL),
            read_format: word(offset_of!(perf_event_attr, read_format)),
            branch_sample_type: word(offset_of!(perf_event_attr, branch_sample_type)),
            sample_regs_user: word(offset_of!(perf_event_attr, sample_regs_user)),
            sample_regs_intr: word(offset_of!(perf_event_attr, sample_regs_intr)),
        };
        Self {
            kind: word(offset_of!(perf_event_attr, type_)) as u32,
            config: word(offset_of!(perf_event_attr, config)),
            is_inherited: flag(attr_flag::INHERIT),
            excludes_user: flag(attr_flag::EXCLUDE_USER),
            excludes_kernel: flag(attr_flag::EXCLUDE_KERNEL),
            layout,
        }
    }
}

/// All of a file but its records.
#[derive(Default)]
pub struct PerfHeader<'a> {
    pub events: Vec<EventAttr>,
    event_of_id: FxHashMap<u64, usize>,
    pub features: BTreeMap<u64, Fields<'a>>,
    pub is_cut_short: bool,
}

impl<'a> PerfHeader<'a> {
    /// The format of a record, which depends on the event that wrote it.
    pub fn layout_of(&self, record: &RawRecord) -> RecordFormat {
        let first = self.events.first().map(|event| event.layout).unwrap_or_default();
        let event =
            record.identifier().filter(|_| first.has_identifier()).and_then(|id| self.event_of_id.get(&id));
        event.map_or(first, |event| self.events[*event].layout)
    }

    pub fn event_with_id(&self, id: u64) -> Option<&EventAttr> {
        self.event_of_id.get(&id).map(|event| &self.events[*event])
    }

    /// A feature that is one string.
    pub fn text(&self, feature: u64) -> Option<String> {
        Some(String::from_utf8_lossy(string(&mut self.features.get(&feature)?.clone())?).into_owned())
    }

    fn add_event(&mut self, attributes: &[u8], mut ids: Fields) {
        self.event_of_id.extend(std::iter::from_fn(|| ids.u64()).map(|id| (id, self.events.len())));
        self.events.push(EventAttr::parse(attributes));
    }

    /// Reads the header, and gives where the records are.
    fn read_header(&mut self, file: &'a [u8]) -> Option<Range<usize>> {
        let section = |[offset, size]: [u64; 2]| Fields(file.get(offset.try_into().ok()?..)?).items(size, 1);
        let mut header = Fields(file.get(MAGIC.len()..)?);
        if header.u64()? == PIPE_HEADER_LENGTH {
            return Some(PIPE_HEADER_LENGTH as usize..file.len());
        }
        let entry_length = header.u64()?;
        // Each entry is a `perf_event_attr`, and then the offset and size of its ids.
        let mut entries = Fields(section(header.words()?)?);
        while let Some((attributes, ids)) =
            entries.items(entry_length, 1).and_then(<[u8]>::split_last_chunk::<16>)
        {
            let ids = section(Fields(ids).words()?)?;
            // Each event has ids of its own, so there cannot be more than the file holds.
            if 8 * self.event_of_id.len() + ids.len() > file.len() || self.events.len() >= MOST_EVENTS {
                return None;
            }
            self.add_event(attributes, Fields(ids));
        }
        let [start, size] = header.words()?;
        // The section of event types, which is unused, comes before the bitmap of features.
        let bits = header.skip(16)?.u64()?;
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

/// Gives each record to `visit`, with the range in the file of the packets that follow it, if any do.
pub fn read<'a>(
    file: &'a [u8],
    mut visit: impl FnMut(&PerfHeader, RawRecord, Range<usize>),
) -> Result<PerfHeader<'a>> {
    ensure!(file.starts_with(MAGIC), "it is no perf.data file; for a file of bare PT packets, use --pt");
    let mut header = PerfHeader::default();
    let range = header.read_header(file).context("its header is damaged or cut short")?;
    let mut rest = Fields(&file[range.clone()]);
    let mut decompressor = Decompressor::new(file.len())?;
    while let Some(record) = rest.record() {
        let mut fields = Fields(record.content);
        let start = range.end - rest.0.len();
        // Two kinds of record are followed by data that their own size does not count.
        let following = match record.kind {
            PERF_RECORD_AUXTRACE => fields.u64(),
            PERF_RECORD_HEADER_TRACING_DATA => {
                fields.u32().map(|length| u64::from(length).next_multiple_of(8))
            }
            _ => None,
        };
        let length = following.map_or(0, |length| length.min(rest.0.len() as u64));
        header.is_cut_short |= following.is_some_and(|following| length < following);
        rest.items(length, 1);
        match record.kind {
            PERF_RECORD_HEADER_ATTR => {
                let length = Fields(record.content).skip(4).and_then(Fields::u32).unwrap_or(0);
                if let Some(attributes) = fields.items(length.into(), 1) {
                    header.add_event(attributes, fields);
                }
            }
            PERF_RECORD_HEADER_FEATURE => {
                header.features.extend(fields.u64().map(|feature| (feature, fields)))
            }
            PERF_RECORD_COMPRESSED | PERF_RECORD_COMPRESSED2 => {
                let packed = if record.kind == PERF_RECORD_COMPRESSED {
                    Some(record.content)
                } else {
                    fields.counted(1)
                };
                decompressor.add(packed.unwrap_or_default(), |record| visit(&header, record, 0..0))?;
            }
            _ => visit(&header, record, start..start + length as usize),
        }
    }
    header.is_cut_short |= !rest.0.is_empty();
    Ok(header)
}

/// Compressed records are one zstd stream, cut anywhere.
struct Decompressor {
    decoder: Decoder<'static>,
    buffer: Vec<u8>,
    /// How many bytes at the start of the buffer are the beginning of a record.
    waiting: usize,
    /// How many more bytes may be decompressed.
    allowance: usize,
}

impl Decompressor {
    fn new(file_length: usize) -> Result<Self> {
        let allowance = file_length.saturating_mul(LARGEST_EXPANSION);
        Ok(Self { decoder: Decoder::new()?, buffer: vec![0; DECOMPRESSED_LENGTH], waiting: 0, allowance })
    }

    fn add(&mut self, mut packed: &[u8], mut visit: impl FnMut(RawRecord)) -> Result<()> {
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
            while let Some(record) = rest.record() {
                visit(record);
            }
            packed = &packed[status.bytes_read..];
            self.waiting = rest.0.len();
            self.allowance = allowance;
            self.buffer.copy_within(filled - self.waiting..filled, 0);
        }
    }
}
