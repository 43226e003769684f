//! The files in which runtimes describe their generated code for perf.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use ptrec_raw::{Address, Record, SpaceId, Ticks};

use crate::linux::{Thread, procfs};
use crate::output::Output;

const JITDUMP_MAGIC: &[u8] = b"DTiJ";
const JITDUMP_CODE_LOAD: u32 = 0;
const JITDUMP_USES_TSC: u64 = 1;

/// Code that a runtime logged when it generated it.
pub struct Function<'a> {
    pub time: Time,
    pub address: Address,
    pub name: &'a [u8],
    pub code: &'a [u8],
}

pub enum Time {
    Ticks(Ticks),
    /// Nanoseconds on the program's CLOCK_MONOTONIC.
    Monotonic(u64),
}

/// A runtime announces its jitdump file by mapping it as executable.
pub fn is_jitdump(path: &[u8]) -> bool {
    path.rsplit(|&byte| byte == b'/')
        .next()
        .is_some_and(|name| name.starts_with(b"jit-") && name.ends_with(b".dump"))
}

/// Reads the process's perf map and jitdump files, as they are when its last thread leaves.
pub fn record_names(thread: Thread, space: SpaceId, jitdumps: &[Vec<u8>], output: &Output) {
    let read = |path: &[u8]| {
        let mut inside = procfs::path(thread.tid(), "root").into_os_string();
        inside.push(OsStr::from_bytes(path));
        fs::metadata(&inside)
            .ok()
            .filter(fs::Metadata::is_file)
            .and_then(|_| fs::read(inside).ok())
            .unwrap_or_default()
    };
    let own_pid =
        procfs::Status::of(thread.tid()).ok().and_then(|status| status.words("NStgid").last()?.parse().ok());
    let map = read(format!("/tmp/perf-{}.map", own_pid.unwrap_or(thread.pid.0)).as_bytes());
    let dumps: Vec<_> = jitdumps.iter().map(|path| read(path)).collect();
    let names = map.split(|&byte| byte == b'\n').filter_map(map_line).chain(
        dumps.iter().flat_map(|dump| jitdump(dump)).map(|f| (f.address.0, f.code.len() as u64, f.name)),
    );
    for (address, length, name) in names {
        output.record(Record::Name { space, address: Address(address), length, name: name.to_vec() });
    }
}

/// `START LENGTH NAME`, with both numbers in hex.
fn map_line(line: &[u8]) -> Option<(u64, u64, &[u8])> {
    let mut rest = line.trim_ascii();
    let mut number = || {
        let (word, after) = rest.split_at(rest.iter().position(u8::is_ascii_whitespace)?);
        rest = after.trim_ascii_start();
        ptrec_cli::parse_address(str::from_utf8(word).ok()?).ok()
    };
    Some((number()?, number()?, rest))
}

/// The functions in a jitdump file, as far as it is whole. perf's `jitdump-specification.txt` defines it.
pub fn jitdump(file: &[u8]) -> impl Iterator<Item = Function<'_>> {
    let word = |bytes: &[u8], at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
    let quad = |bytes: &[u8], at: usize| Some(u64::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
    let header_length = word(file, 8).filter(|_| file.starts_with(JITDUMP_MAGIC));
    let uses_tsc = quad(file, 32).is_some_and(|flags| flags & JITDUMP_USES_TSC != 0);
    let mut rest = header_length.and_then(|length| file.get(length as usize..)).unwrap_or_default();
    let records =
        std::iter::from_fn(move || rest.split_off(..word(rest, 4).filter(|&length| length > 0)? as usize));
    records.filter(move |record| word(record, 0) == Some(JITDUMP_CODE_LOAD)).filter_map(move |record| {
        let name = record.get(56..)?.split(|&byte| byte == 0).next()?;
        let code = record.get(57 + name.len()..)?.get(..quad(record, 40)? as usize)?;
        let time =
            if uses_tsc { Time::Ticks(Ticks(quad(record, 8)?)) } else { Time::Monotonic(quad(record, 8)?) };
        Some(Function { time, address: Address(quad(record, 32)?), name, code })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn map_lines_read_the_same_however_runtimes_write_them() {
        for line in ["7f001000 2a JS:*f a.js:1", "0x00007F001000  0x000000000000002a\tJS:*f a.js:1\r"] {
            assert_eq!(map_line(line.as_bytes()), Some((0x7f00_1000, 0x2a, b"JS:*f a.js:1".as_slice())));
        }
        assert_eq!(map_line(b"7f001000 2"), None);
    }
}
