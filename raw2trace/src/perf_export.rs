//! Writes a recording as a `perf.data` that `perf script` decodes.
//!
//! Without time stamps perf decodes a thread when it exits, against the mappings that it has then. So each stretch of a
//! stream that has one view of the code becomes a life of its own, with a buffer of its own.

use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, ensure};
use ptrec_raw::packet::{Packet, PacketReader};
use ptrec_raw::{Pid, SpaceId, Tid, View};
use rustc_hash::FxHashMap;

use crate::extract::{parts, thread_ids};
use crate::memory::Stretch;
use crate::source::{Pieces, Source, recording};

/// Each life repeats its mappings, and costs perf a decoder.
const MOST_MAPPINGS: usize = 5_000_000;
/// Any number will do that no built-in kind of event has.
const PT_TYPE: u64 = 8;
const USER: u16 = 2;
// Bits of the event's `config`.
const BRANCHES: u64 = 1 | 1 << 13;
const TSC: u64 = 1 << 10;
const NO_RETURN_COMPRESSION: u64 = 1 << 11;

/// Writes the chosen threads of a recording in perf's pipe format. Code that is in no file goes to `code`, which must end
/// up at `code_path`. Gives notes for the user.
pub fn export_perf(
    folder: &Path,
    is_chosen: impl Fn(Tid) -> bool,
    output: &mut dyn Write,
    code: &mut Vec<u8>,
    code_path: &Path,
) -> Result<Vec<String>> {
    let source = recording::open(folder)?;
    let ids = thread_ids(&source, "--to perf")?;
    let mut writer = Writer {
        source: &source,
        output,
        code,
        code_path,
        stored: FxHashMap::default(),
        life: None,
        lives: 0,
        mappings: 0,
    };
    writer.begin()?;
    for piece in Pieces::by_stream(&source) {
        let piece = piece?;
        for (view, packets) in parts(&piece).into_iter().filter(|_| is_chosen(ids[piece.stream].1)) {
            writer.add(piece.stream, ids[piece.stream], view, packets)?;
        }
    }
    writer.end_life()?;
    let has_kernel = source.hardware.as_ref().is_some_and(|hardware| hardware.kernel);
    Ok(Vec::from_iter(
        has_kernel
            .then(|| "perf lacks the kernel's code, and reports an error at each entry to it".to_owned()),
    ))
}

struct Life {
    stream: usize,
    ids: (Pid, Tid),
    view: (SpaceId, View),
    packets: Vec<u8>,
    written: u64,
}

struct Writer<'a> {
    source: &'a Source,
    output: &'a mut dyn Write,
    code: &'a mut Vec<u8>,
    code_path: &'a Path,
    /// Where in `code` each stretch of bytes is.
    stored: FxHashMap<&'a [u8], u64>,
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
        let header = u64::from(kind) | u64::from(misc) << 32 | (8 + content.len() as u64) << 48;
        Ok(self.output.write_all(&[&header.to_le_bytes(), content.as_slice()].concat())?)
    }

    fn begin(&mut self) -> Result<()> {
        self.output.write_all(&[*b"PERFILE2", 16u64.to_le_bytes()].concat())?;
        let config =
            self.source.hardware.as_ref().map_or(0, |it| it.config & NO_RETURN_COMPRESSION) | BRANCHES;
        let (address_and_thread, excludes_kernel) = (0b11, 1 << 5);
        // The first version of `perf_event_attr`, and the event's id.
        self.record(
            64,
            0,
            &[PT_TYPE | 64 << 32, config, 1, address_and_thread, 0, excludes_kernel, 0, 0, 1],
            None,
        )?;
        self.record(70, 0, &[1, PT_TYPE, 0, 1, 0, 0, TSC, NO_RETURN_COMPRESSION, 0, 0, 0], None)
    }

    fn add(
        &mut self,
        stream: usize,
        ids @ (pid, tid): (Pid, Tid),
        view: (SpaceId, View),
        packets: &[u8],
    ) -> Result<()> {
        if let Some(life) = self.life.as_mut().filter(|life| life.stream == stream && life.view != view) {
            // The next PSB+ says how far the thread had come. perf has to be told as by an interrupt there.
            life.packets.extend(interruption_at_psb(packets));
        }
        if self.life.as_ref().is_none_or(|life| (life.stream, life.view) != (stream, view)) {
            self.end_life()?;
            let name = self.source.tasks[stream].name.as_slice();
            self.record(3, USER, &[pair(pid.0, tid.0)], Some(name))?;
            self.source.memory.stretches(view.0, view.1).try_for_each(|stretch| self.map(ids, stretch))?;
            self.life = Some(Life { stream, ids, view, packets: Vec::new(), written: 0 });
        }
        self.flush(false)?;
        self.life.iter_mut().for_each(|life| life.packets.extend(packets));
        Ok(())
    }

    fn map(
        &mut self,
        (pid, tid): (Pid, Tid),
        Stretch { address, bytes, file, .. }: Stretch<'a>,
    ) -> Result<()> {
        self.mappings += 1;
        ensure!(
            self.mappings <= MOST_MAPPINGS,
            "the code changes too often for perf's format; choose fewer threads with --tid"
        );
        let (path, offset) = match file.and_then(|(image, offset)| Some((image.file()?, offset))) {
            Some(found) => found,
            None => {
                let offset = self.stored.entry(bytes).or_insert_with(|| {
                    self.code.extend(bytes);
                    (self.code.len() - bytes.len()) as u64
                });
                (self.code_path, *offset)
            }
        };
        self.record(
            1,
            USER,
            &[pair(pid.0, tid.0), address.0, bytes.len() as u64, offset],
            Some(path.as_os_str().as_bytes()),
        )
    }

    /// perf takes a chunk's padding for packets, so only a life's last chunk may need any.
    fn flush(&mut self, is_last: bool) -> Result<()> {
        let Some(mut life) = self.life.take() else { return Ok(()) };
        let length =
            if is_last { life.packets.len().next_multiple_of(8) } else { life.packets.len() / 8 * 8 };
        life.packets.resize(length.max(life.packets.len()), 0);
        if length > 0 {
            let owner = [pair(self.lives.cast_signed(), life.ids.1.0), pair(-1, 0)];
            self.record(71, 0, &[length as u64, life.written, 0, owner[0], owner[1]], None)?;
            self.output.write_all(life.packets.drain(..length).as_slice())?;
        }
        life.written += length as u64;
        self.life = Some(life);
        Ok(())
    }

    fn end_life(&mut self) -> Result<()> {
        self.flush(true)?;
        let Some(Life { ids: (pid, tid), .. }) = self.life.take() else { return Ok(()) };
        self.lives += 1;
        self.record(4, USER, &[pair(pid.0, pid.0), pair(tid.0, tid.0), 0], None)
    }
}
