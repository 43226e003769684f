//! Writes a recording as a `perf.data` that `perf script` decodes.
//!
//! Without time stamps, perf decodes a thread's packets when the thread exits, against the mappings that it has then.
//! So it cannot follow code that changes. Each part of a stream that ran in one generation of the code is therefore
//! written as a whole *life* of its thread: a `PERF_RECORD_COMM`, that generation's mappings, the packets in a buffer
//! of their own, and a `PERF_RECORD_EXIT`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ptrec_raw::packet::{Packet, PacketReader};
use ptrec_raw::perf::bindings::{
    PERF_ATTR_SIZE_VER0, PERF_RECORD_COMM, PERF_RECORD_EXIT, PERF_RECORD_MISC_USER, PERF_RECORD_MMAP,
    PERF_SAMPLE_IDENTIFIER, PERF_SAMPLE_IP, PERF_SAMPLE_TID,
};
use ptrec_raw::{Address, Generation, ImageId, Pid, SpaceId, Tid};
use ptrec_x86::MAX_INSTRUCTION_LENGTH;
use rustc_hash::FxHashMap;

use super::streams::{split_by_generation, thread_ids};
use crate::decode::async_disable_at;
use crate::memory::{CodeImage, CodeRange, PartialImage};
use crate::source::perf::abi::{
    HEADER_AUXTRACE, MAGIC, PERF_AUXTRACE_INTEL_PT, PERF_RECORD_AUXTRACE, PERF_RECORD_AUXTRACE_INFO,
    attr_flag,
};
use crate::source::{Batches, PacketSource, recording, rtit_ctl};

/// Each life repeats its mappings, and costs perf a decoder.
const MOST_MAPPINGS: usize = 5_000_000;
/// Any number will do that no built-in kind of event has.
const PT_TYPE: u64 = 8;
const USER: u16 = PERF_RECORD_MISC_USER as u16;
const EVENT_ID: u64 = 1;
/// The header is followed by the event's id, the event, and the records.
const HEADER_SIZE: u64 = 104;
const EVENT_SIZE: u64 = 80;
const RECORDS_START: u64 = HEADER_SIZE + 8 + EVENT_SIZE;
/// How far an instruction can reach past its first byte.
const OVERHANG: usize = MAX_INSTRUCTION_LENGTH - 1;
/// perf has room for `PATH_MAX` bytes of a path, with its NUL.
const LONGEST_TEXT: usize = 4095;

/// Writes the chosen threads of a recording. Code that is in no file goes to `code`, which must end
/// up at `code_path`. Modules that the recording has only in part go to the folder `modules_path`. Gives notes for the user.
pub fn export_perf(
    folder: &Path,
    is_chosen: impl Fn(Tid) -> bool,
    output: &mut BufWriter<File>,
    code: &mut Vec<u8>,
    code_path: &Path,
    modules_path: &Path,
) -> Result<Vec<String>> {
    let source = recording::open(folder).context("--to perf needs the recording beside the trace")?;
    let ids = thread_ids(&source.streams, "--to perf")?;
    let mut writer = PerfDataWriter {
        source: &source,
        output,
        code,
        code_path,
        modules_path,
        partial_images: BTreeMap::new(),
        stored: FxHashMap::default(),
        current: (Pid(0), Tid(0)),
        life: None,
        lives: 0,
        mappings: 0,
    };
    writer.begin()?;
    let progress = ptrec_cli::progress_bar("Exporting", source.stored_length());
    for batch in Batches::by_stream(&source) {
        let batch = batch?;
        progress.inc(batch.stored_length);
        for (generation, packets) in
            split_by_generation(&batch).into_iter().filter(|_| is_chosen(ids[batch.stream].1))
        {
            writer.add(batch.stream, ids[batch.stream], generation, packets)?;
        }
    }
    writer.finish()?;
    let mut notes = Vec::new();
    if !writer.partial_images.is_empty() {
        write_modules(modules_path, &writer.partial_images)?;
        notes.push(format!("modules went to {}, where perf reads them", modules_path.display()));
    }
    if source.pt_setup.as_ref().is_some_and(|setup| setup.kernel) {
        notes.push("perf lacks the kernel's code, and reports an error at each entry to it".to_owned());
    }
    Ok(notes)
}

fn write_modules(path: &Path, images: &BTreeMap<ImageId, &PartialImage>) -> Result<()> {
    let is_ours = |name: &str| u128::from_str_radix(name, 16).is_ok_and(|id| ImageId(id).to_string() == name);
    ptrec_cli::replace_folder(path, is_ours, |folder| {
        let create = |id: &ImageId| ptrec_cli::create_private(&folder.join(id.to_string()));
        images.iter().try_for_each(|(id, image)| image.write_elf(&create(id)?))
    })
}

struct ThreadLife {
    stream: usize,
    ids: (Pid, Tid),
    generation: (SpaceId, Generation),
    written: u64,
}

struct PerfDataWriter<'a> {
    source: &'a PacketSource,
    output: &'a mut BufWriter<File>,
    code: &'a mut Vec<u8>,
    code_path: &'a Path,
    modules_path: &'a Path,
    /// Those that have been mapped from there.
    partial_images: BTreeMap<ImageId, &'a PartialImage>,
    /// Where in `code` each range of bytes is.
    stored: FxHashMap<Vec<u8>, u64>,
    /// The thread that records are about.
    current: (Pid, Tid),
    life: Option<ThreadLife>,
    lives: u32,
    mappings: usize,
}

/// Two 32-bit fields as one little-endian word.
fn pair(low: i32, high: i32) -> u64 {
    u64::from(low.cast_unsigned()) | u64::from(high.cast_unsigned()) << 32
}

/// A FUP and a TIP.PGD at the address in the PSB+ with which `packets` begin, if that has one.
fn async_disable_at_psb(packets: &[u8]) -> Vec<u8> {
    let mut reader = PacketReader::new(packets, 0);
    let mut header = std::iter::from_fn(|| reader.read().ok()).take_while(|packet| *packet != Packet::PsbEnd);
    let address =
        header.find_map(|packet| if let Packet::Fup(ip) = packet { ip.expand(&mut 0) } else { None });
    address.map(async_disable_at).unwrap_or_default()
}

impl<'a> PerfDataWriter<'a> {
    /// Writes a record of these words and this text. The kernel's kinds of record end with the thread and the event's
    /// id.
    fn record(&mut self, kind: u32, misc: u16, words: &[u64], text: Option<&[u8]>) -> Result<()> {
        let mut content: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        if let Some(text) = text {
            content.extend(&text[..text.len().min(LONGEST_TEXT)]);
            content.resize((content.len() + 1).next_multiple_of(8), 0);
        }
        if matches!(kind, PERF_RECORD_MMAP | PERF_RECORD_COMM | PERF_RECORD_EXIT) {
            content.extend(pair(self.current.0.0, self.current.1.0).to_le_bytes());
            content.extend(EVENT_ID.to_le_bytes());
        }
        let header = u64::from(kind) | u64::from(misc) << 32 | (8 + content.len() as u64) << 48;
        Ok(self.output.write_all(&[&header.to_le_bytes(), content.as_slice()].concat())?)
    }

    fn words(&mut self, words: &[u64]) -> Result<()> {
        for word in words {
            self.output.write_all(&word.to_le_bytes())?;
        }
        Ok(())
    }

    /// Writes the file's header and its one event. The records that follow take `data_size` bytes.
    fn header(&mut self, data_size: u64) -> Result<()> {
        self.words(&[u64::from_le_bytes(*MAGIC), HEADER_SIZE, EVENT_SIZE])?;
        // The offsets and sizes of the events, the records and the unused event types.
        self.words(&[HEADER_SIZE + 8, EVENT_SIZE, RECORDS_START, data_size, 0, 0])?;
        // The bitmap of features.
        self.words(&[1 << HEADER_AUXTRACE, 0, 0, 0])?;
        self.words(&[EVENT_ID])?;

        let recorded_config = self.source.pt_setup.as_ref().map_or(0, |setup| setup.config);
        let config = recorded_config & rtit_ctl::NORETCOMP | rtit_ctl::PT | rtit_ctl::BRANCH;
        let type_and_size = PT_TYPE | u64::from(PERF_ATTR_SIZE_VER0) << 32;
        let sample_period = 1;
        let sample_type = u64::from(PERF_SAMPLE_IP | PERF_SAMPLE_TID | PERF_SAMPLE_IDENTIFIER);
        let flags = attr_flag::EXCLUDE_KERNEL | attr_flag::SAMPLE_ID_ALL;
        // The first version of `perf_event_attr`, and then the offset and size of its list of ids.
        self.words(&[type_and_size, config, sample_period, sample_type, 0, flags, 0, 0])?;
        self.words(&[HEADER_SIZE, 8])
    }

    fn begin(&mut self) -> Result<()> {
        self.header(0)?;
        // The values are those that `AuxtraceInfo` reads. They say that there is no clock, and no switch records.
        let kind = PERF_AUXTRACE_INTEL_PT.into();
        let info = [kind, PT_TYPE, 0, 1, 0, 0, rtit_ctl::TSC, rtit_ctl::NORETCOMP, 0, 0, 0];
        self.record(PERF_RECORD_AUXTRACE_INFO, 0, &info, None)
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
            self.packets(&async_disable_at_psb(packets))?;
        }
        if self.life.as_ref().is_none_or(|life| (life.stream, life.generation) != (stream, generation)) {
            self.end_life()?;
            self.current = ids;
            let name = String::from_utf8_lossy(&self.source.tasks[stream].name);
            // perf prints a name as it is.
            self.record(
                PERF_RECORD_COMM,
                USER,
                &[pair(pid.0, tid.0)],
                Some(ptrec_cli::printable(&name).as_bytes()),
            )?;
            let ranges = self.source.memory.code_ranges(generation.0, generation.1)?;
            for (index, range) in ranges.iter().enumerate() {
                self.map(range, &ranges[index + 1..])?;
            }
            self.life = Some(ThreadLife { stream, ids, generation, written: 0 });
        }
        self.packets(packets)
    }

    /// perf reads an instruction from the file that holds its first byte. Where other code follows a range, its
    /// last bytes are therefore copied together with those that follow.
    fn map(&mut self, range: &CodeRange<'a>, following: &[CodeRange]) -> Result<()> {
        let mut beyond = Vec::<u8>::new();
        let mut end = range.address.plus(range.bytes.len() as u64);
        for next in following {
            if next.address != end || beyond.len() == OVERHANG {
                break;
            }
            beyond.extend(next.bytes.iter().take(OVERHANG - beyond.len()));
            end = end.plus(next.bytes.len() as u64);
        }
        let mut in_file = 0;
        if let Some((image, offset)) = range.file
            && let Some(path) = self.file_of(image)
        {
            let piece = image.pieces()?.into_iter().rfind(|(from, _)| *from <= offset);
            let rest = piece.and_then(|(from, all)| all.get((offset - from) as usize + range.bytes.len()..));
            let goes_on = beyond.is_empty() || rest.is_some_and(|rest| rest.starts_with(&beyond));
            in_file = range.bytes.len().saturating_sub(if goes_on { 0 } else { OVERHANG });
            self.map_file(range.address, in_file, &path, offset)?;
        }
        let copied = &range.bytes[in_file..];
        if copied.is_empty() {
            return Ok(());
        }
        let offset = *self.stored.entry([copied, &beyond].concat()).or_insert_with_key(|bytes| {
            self.code.extend(bytes);
            (self.code.len() - bytes.len()) as u64
        });
        self.map_file(range.address.plus(in_file as u64), copied.len(), self.code_path, offset)
    }

    fn file_of(&mut self, image: &'a CodeImage) -> Option<PathBuf> {
        let CodeImage::Partial(partial) = image else { return image.file().map(Path::to_owned) };
        self.partial_images.insert(partial.id(), partial);
        Some(self.modules_path.join(partial.id().to_string()))
    }

    fn map_file(&mut self, address: Address, length: usize, path: &Path, offset: u64) -> Result<()> {
        self.mappings += 1;
        ensure!(
            self.mappings <= MOST_MAPPINGS,
            "the code changes too often for perf's format; choose fewer threads with --tid"
        );
        let words = [pair(self.current.0.0, self.current.1.0), address.0, length as u64, offset];
        if length == 0 {
            Ok(())
        } else {
            self.record(PERF_RECORD_MMAP, USER, &words, Some(path.as_os_str().as_bytes()))
        }
    }

    /// Writes packets of the current life. They must be whole, because perf does not join a packet from two records.
    /// The padding to 8 bytes is PAD packets.
    fn packets(&mut self, packets: &[u8]) -> Result<()> {
        let Some(life) = self.life.as_mut().filter(|_| !packets.is_empty()) else { return Ok(()) };
        let length = packets.len().next_multiple_of(8);
        // The size, the offset in the buffer, no reference time, the buffer and the thread, and no CPU.
        let words =
            [length as u64, life.written, 0, pair(self.lives.cast_signed(), life.ids.1.0), pair(-1, 0)];
        life.written += length as u64;
        self.record(PERF_RECORD_AUXTRACE, 0, &words, None)?;
        self.output.write_all(packets)?;
        Ok(self.output.write_all(&[0; 8][..length - packets.len()])?)
    }

    fn end_life(&mut self) -> Result<()> {
        let Some(ThreadLife { ids: (pid, tid), .. }) = self.life.take() else { return Ok(()) };
        self.lives += 1;
        self.record(PERF_RECORD_EXIT, USER, &[pair(pid.0, pid.0), pair(tid.0, tid.0), 0], None)
    }
}
