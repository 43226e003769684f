//! Writes a recording as a `perf.data` that `perf script` decodes.
//!
//! Without time stamps perf decodes a thread when it exits, against the mappings that it has then. So each stretch of a
//! stream that has one generation of the code becomes a life of its own, with a buffer of its own.

use std::fs::File;
use std::io::{BufWriter, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ptrec_raw::packet::{Packet, PacketReader};
use ptrec_raw::{Address, Generation, Pid, SpaceId, Tid};
use rustc_hash::FxHashMap;

use crate::extract::{parts, thread_ids};
use crate::memory::Stretch;
use crate::source::{Pieces, Source, recording};

/// Each life repeats its mappings, and costs perf a decoder.
const MOST_MAPPINGS: usize = 5_000_000;
/// Any number will do that no built-in kind of event has.
const PT_TYPE: u64 = 8;
const USER: u16 = 2;
const EVENT_ID: u64 = 1;
/// The header is followed by the event's id, the event, and the records.
const HEADER_SIZE: u64 = 104;
const EVENT_SIZE: u64 = 80;
const RECORDS_START: u64 = HEADER_SIZE + 8 + EVENT_SIZE;
const HAS_AUXTRACE_INDEX: u64 = 1 << 18;
/// How far an instruction can reach past its first byte.
const OVERHANG: usize = 14;
// Kinds of record.
const MMAP: u32 = 1;
const COMM: u32 = 3;
const EXIT: u32 = 4;
const AUXTRACE_INFO: u32 = 70;
const AUXTRACE: u32 = 71;
// Bits of the event's `config`.
const BRANCHES: u64 = 1 | 1 << 13;
const TSC: u64 = 1 << 10;
const NO_RETURN_COMPRESSION: u64 = 1 << 11;

/// Writes the chosen threads of a recording. Code that is in no file goes to `code`, which must end
/// up at `code_path`. Gives notes for the user.
pub fn export_perf(
    folder: &Path,
    is_chosen: impl Fn(Tid) -> bool,
    output: &mut BufWriter<File>,
    code: &mut Vec<u8>,
    code_path: &Path,
) -> Result<Vec<String>> {
    let source = recording::open(folder).context("--to perf needs the recording beside the trace")?;
    let ids = thread_ids(&source, "--to perf")?;
    let mut writer = Writer {
        source: &source,
        output,
        code,
        code_path,
        stored: FxHashMap::default(),
        current: Default::default(),
        life: None,
        lives: 0,
        mappings: 0,
    };
    writer.begin()?;
    let progress = ptrec_cli::progress_bar("Exporting", source.streams.iter().map(|it| it.weight).sum());
    for piece in Pieces::by_stream(&source) {
        let piece = piece?;
        progress.inc(piece.weight);
        for (generation, packets) in parts(&piece).into_iter().filter(|_| is_chosen(ids[piece.stream].1)) {
            writer.add(piece.stream, ids[piece.stream], generation, packets)?;
        }
    }
    writer.finish()?;
    let has_kernel = source.hardware.as_ref().is_some_and(|hardware| hardware.kernel);
    Ok(Vec::from_iter(
        has_kernel
            .then(|| "perf lacks the kernel's code, and reports an error at each entry to it".to_owned()),
    ))
}

struct Life {
    stream: usize,
    ids: (Pid, Tid),
    generation: (SpaceId, Generation),
    written: u64,
}

struct Writer<'a> {
    source: &'a Source,
    output: &'a mut BufWriter<File>,
    code: &'a mut Vec<u8>,
    code_path: &'a Path,
    /// Where in `code` each stretch of bytes is.
    stored: FxHashMap<Vec<u8>, u64>,
    /// The thread that records are about.
    current: (Pid, Tid),
    life: Option<Life>,
    lives: u32,
    mappings: usize,
}

fn pair(low: i32, high: i32) -> u64 {
    u64::from(low.cast_unsigned()) | u64::from(high.cast_unsigned()) << 32
}

/// A FUP and a TIP.PGD at the address in the PSB+ with which `packets` begin, if that has one.
fn interruption_at_psb(packets: &[u8]) -> Vec<u8> {
    let mut reader = PacketReader::new(packets, 0);
    let mut header = std::iter::from_fn(|| reader.read().ok()).take_while(|packet| *packet != Packet::PsbEnd);
    let address =
        header.find_map(|packet| if let Packet::Fup(ip) = packet { ip.expand(&mut 0) } else { None });
    address.map(crate::decode::interruption_at).unwrap_or_default()
}

impl<'a> Writer<'a> {
    fn record(&mut self, kind: u32, misc: u16, words: &[u64], text: Option<&[u8]>) -> Result<()> {
        let mut content: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        if let Some(text) = text {
            content.extend(&text[..text.len().min(4095)]);
            content.resize((content.len() + 1).next_multiple_of(8), 0);
        }
        if matches!(kind, MMAP | COMM | EXIT) {
            content.extend(pair(self.current.0.0, self.current.1.0).to_le_bytes());
            content.extend(EVENT_ID.to_le_bytes());
        }
        let header = u64::from(kind) | u64::from(misc) << 32 | (8 + content.len() as u64) << 48;
        Ok(self.output.write_all(&[&header.to_le_bytes(), content.as_slice()].concat())?)
    }

    fn words(&mut self, words: &[u64]) -> Result<()> {
        Ok(words.iter().try_for_each(|word| self.output.write_all(&word.to_le_bytes()))?)
    }

    /// Writes the file's header and its one event. The records that follow take `data_size` bytes.
    fn header(&mut self, data_size: u64) -> Result<()> {
        self.words(&[u64::from_le_bytes(*b"PERFILE2"), HEADER_SIZE, EVENT_SIZE])?;
        self.words(&[HEADER_SIZE + 8, EVENT_SIZE, RECORDS_START, data_size, 0, 0])?;
        self.words(&[HAS_AUXTRACE_INDEX, 0, 0, 0, EVENT_ID])?;
        let config =
            self.source.hardware.as_ref().map_or(0, |it| it.config & NO_RETURN_COMPRESSION) | BRANCHES;
        let (address_thread_and_id, excludes_kernel, records_have_ids) = (0b11 | 1 << 16, 1 << 5, 1 << 18);
        let flags = excludes_kernel | records_have_ids;
        // The first version of `perf_event_attr`, and where its id is.
        self.words(&[PT_TYPE | 64 << 32, config, 1, address_thread_and_id, 0, flags, 0, 0, HEADER_SIZE, 8])
    }

    fn begin(&mut self) -> Result<()> {
        self.header(0)?;
        self.record(AUXTRACE_INFO, 0, &[1, PT_TYPE, 0, 1, 0, 0, TSC, NO_RETURN_COMPRESSION, 0, 0, 0], None)
    }

    fn finish(&mut self) -> Result<()> {
        self.end_life()?;
        let end = self.output.stream_position()?;
        // perf queues the buffers that the index lists, or all if it is empty, before it reads any other record. It
        // would then decode all lives of a thread at its first exit. So the one entry leads to no buffer.
        self.words(&[end + 16, 24, 1, RECORDS_START, 0])?;
        self.output.rewind()?;
        self.header(end - RECORDS_START)
    }

    fn add(
        &mut self,
        stream: usize,
        ids @ (pid, tid): (Pid, Tid),
        generation: (SpaceId, Generation),
        packets: &[u8],
    ) -> Result<()> {
        if self.life.as_ref().is_some_and(|life| life.stream == stream && life.generation != generation) {
            // The next PSB+ says how far the thread had come. perf has to be told as by an interrupt there.
            self.packets(&interruption_at_psb(packets))?;
        }
        if self.life.as_ref().is_none_or(|life| (life.stream, life.generation) != (stream, generation)) {
            self.end_life()?;
            self.current = ids;
            let name = String::from_utf8_lossy(&self.source.tasks[stream].name);
            // perf prints a name as it is.
            self.record(COMM, USER, &[pair(pid.0, tid.0)], Some(ptrec_cli::printable(&name).as_bytes()))?;
            let stretches: Vec<Stretch> = self.source.memory.stretches(generation.0, generation.1).collect();
            (0..stretches.len())
                .try_for_each(|index| self.map(&stretches[index], &stretches[index + 1..]))?;
            self.life = Some(Life { stream, ids, generation, written: 0 });
        }
        self.packets(packets)
    }

    /// perf reads an instruction from the file that holds its first byte. Where other code follows a stretch, its
    /// last bytes are therefore copied together with those that follow.
    fn map(&mut self, stretch: &Stretch, following: &[Stretch]) -> Result<()> {
        let (mut beyond, mut end) = (Vec::<u8>::new(), stretch.address.plus(stretch.bytes.len() as u64));
        for next in following {
            if next.address != end || beyond.len() == OVERHANG {
                break;
            }
            beyond.extend(next.bytes.iter().take(OVERHANG - beyond.len()));
            end = end.plus(next.bytes.len() as u64);
        }
        let mut in_file = 0;
        if let Some((image, offset)) = stretch.file
            && let Some(path) = image.file()
        {
            let rest = image.content().ok().and_then(|all| all.get(offset as usize + stretch.bytes.len()..));
            let goes_on = beyond.is_empty() || rest.is_some_and(|rest| rest.starts_with(&beyond));
            in_file = stretch.bytes.len().saturating_sub(if goes_on { 0 } else { OVERHANG });
            self.map_file(stretch.address, in_file, path, offset)?;
        }
        let copied = &stretch.bytes[in_file..];
        if copied.is_empty() {
            return Ok(());
        }
        let offset = *self.stored.entry([copied, &beyond].concat()).or_insert_with_key(|bytes| {
            self.code.extend(bytes);
            (self.code.len() - bytes.len()) as u64
        });
        self.map_file(stretch.address.plus(in_file as u64), copied.len(), self.code_path, offset)
    }

    fn map_file(&mut self, address: Address, length: usize, path: &Path, offset: u64) -> Result<()> {
        self.mappings += 1;
        ensure!(
            self.mappings <= MOST_MAPPINGS,
            "the code changes too often for perf's format; choose fewer threads with --tid"
        );
        let words = [pair(self.current.0.0, self.current.1.0), address.0, length as u64, offset];
        if length == 0 { Ok(()) } else { self.record(MMAP, USER, &words, Some(path.as_os_str().as_bytes())) }
    }

    /// They must be whole, because perf does not join a packet from two chunks. The padding is PAD packets.
    fn packets(&mut self, packets: &[u8]) -> Result<()> {
        let Some(life) = self.life.as_mut().filter(|_| !packets.is_empty()) else { return Ok(()) };
        let length = packets.len().next_multiple_of(8);
        let words =
            [length as u64, life.written, 0, pair(self.lives.cast_signed(), life.ids.1.0), pair(-1, 0)];
        life.written += length as u64;
        self.record(AUXTRACE, 0, &words, None)?;
        self.output.write_all(packets)?;
        Ok(self.output.write_all(&[0; 8][..length - packets.len()])?)
    }

    fn end_life(&mut self) -> Result<()> {
        let Some(Life { ids: (pid, tid), .. }) = self.life.take() else { return Ok(()) };
        self.lives += 1;
        self.record(EXIT, USER, &[pair(pid.0, pid.0), pair(tid.0, tid.0), 0], None)
    }
}
