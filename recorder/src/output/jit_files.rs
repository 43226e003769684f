//! The files in which runtimes describe their generated code for perf.
//!
//! A perf map, `/tmp/perf-PID.map`, is text with a name for each range of addresses. A jitdump file, `jit-PID.dump`,
//! is binary, and has the code itself and the time at which it was made too.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{fs, io};

use ptrec_raw::{Address, Record, SpaceId, Ticks};

use super::Output;
use crate::linux::{self, Thread, procfs};
use crate::messages::say_once;

/// The layout of a jitdump file, from perf's `jitdump-specification.txt`. Fields are given by their offsets.
mod layout {
    /// The file's first four bytes.
    pub const MAGIC: &[u8] = b"DTiJ";
    pub const HEADER_SIZE: usize = 8;
    pub const HEADER_FLAGS: usize = 32;
    /// The flag which says that times are ticks of the time-stamp counter.
    pub const JITDUMP_FLAGS_ARCH_TIMESTAMP: u64 = 1;

    /// Every record begins with these.
    pub const RECORD_ID: usize = 0;
    pub const RECORD_SIZE: usize = 4;
    pub const RECORD_TIMESTAMP: usize = 8;

    /// The id of a record of new code, and its fields. The code follows the name's closing zero.
    pub const JIT_CODE_LOAD: u32 = 0;
    pub const CODE_ADDRESS: usize = 32;
    pub const CODE_SIZE: usize = 40;
    pub const CODE_NAME: usize = 56;
}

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

/// Records the names in the process's perf map and jitdump files, as they are when its last thread leaves.
///
/// Names change nothing about what ran. So a file that cannot be read is no failure of the recording, only a warning.
pub fn record_names(thread: Thread, space: SpaceId, jitdumps: &[Vec<u8>], output: &Output) {
    let record = |address, length, name: &[u8]| {
        output.record(Record::Name { space, address, length, name: name.to_vec() })
    };
    let map = read_or_warn(thread, perf_map_path(thread).as_bytes());
    for line in map.split(|&byte| byte == b'\n').filter_map(MapLine::parse) {
        record(line.address, line.length, line.name);
    }
    for path in jitdumps {
        for function in jitdump(&read_or_warn(thread, path)) {
            record(function.address, function.code.len() as u64, function.name);
        }
    }
}

/// A process names its map by the id that it has in its own pid namespace, which is the last in `NStgid`.
fn perf_map_path(thread: Thread) -> String {
    let status = linux::retry_shortage(|| procfs::Status::of(thread.tid()));
    let own_id = status.ok().and_then(|status| status.words("NStgid").last()?.parse().ok());
    format!("/tmp/perf-{}.map", own_id.unwrap_or(thread.pid.0))
}

/// The content of what the thread means by `path`, or nothing.
fn read_or_warn(thread: Thread, path: &[u8]) -> Vec<u8> {
    let path = OsStr::from_bytes(path);
    let mut as_we_see_it = procfs::path(thread.tid(), "root").into_os_string();
    as_we_see_it.push(path);
    linux::retry_shortage(|| read_if_present(as_we_see_it.as_ref())).unwrap_or_else(|error| {
        say_once(format_args!(
            "warning: cannot read {}, so generated code may lack names: {error}",
            path.display()
        ));
        Vec::new()
    })
}

/// Nearly all programs have no such file, and we may not look into the root of one that has ended or is not dumpable.
/// So only a shortage of ours, or a file that is there and cannot be read, is an error.
fn read_if_present(path: &Path) -> io::Result<Vec<u8>> {
    match fs::metadata(path) {
        // Opening anything but a plain file could block or have effects.
        Ok(metadata) if metadata.is_file() => fs::read(path),
        Err(error) if linux::is_shortage(&error) => Err(error),
        Ok(_) | Err(_) => Ok(Vec::new()),
    }
}

/// A line of a perf map: `START LENGTH NAME`, with both numbers in hex.
#[derive(Debug, PartialEq, Eq)]
struct MapLine<'a> {
    address: Address,
    length: u64,
    name: &'a [u8],
}

impl<'a> MapLine<'a> {
    fn parse(line: &'a [u8]) -> Option<Self> {
        let mut rest = line.trim_ascii();
        let mut number = || {
            let (word, after) = rest.split_at(rest.iter().position(u8::is_ascii_whitespace)?);
            rest = after.trim_ascii_start();
            ptrec_cli::parse_address(str::from_utf8(word).ok()?).ok()
        };
        Some(Self { address: Address(number()?), length: number()?, name: rest })
    }
}

/// The functions in a jitdump file, as far as it is whole. Its runtime may still be writing it.
pub fn jitdump(file: &[u8]) -> impl Iterator<Item = Function<'_>> {
    let header_size = u32_at(file, layout::HEADER_SIZE).filter(|_| file.starts_with(layout::MAGIC));
    let uses_tsc = u64_at(file, layout::HEADER_FLAGS)
        .is_some_and(|flags| flags & layout::JITDUMP_FLAGS_ARCH_TIMESTAMP != 0);
    let mut rest = header_size.and_then(|size| file.get(size as usize..)).unwrap_or_default();
    let records = std::iter::from_fn(move || {
        let size = u32_at(rest, layout::RECORD_SIZE).filter(|&size| size > 0)?;
        rest.split_off(..size as usize)
    });
    let loads = records.filter(|record| u32_at(record, layout::RECORD_ID) == Some(layout::JIT_CODE_LOAD));
    loads.filter_map(move |record| {
        let timestamp = u64_at(record, layout::RECORD_TIMESTAMP)?;
        let name = record.get(layout::CODE_NAME..)?.split(|&byte| byte == 0).next()?;
        let after_name = record.get(layout::CODE_NAME + name.len() + 1..)?;
        Some(Function {
            time: if uses_tsc { Time::Ticks(Ticks(timestamp)) } else { Time::Monotonic(timestamp) },
            address: Address(u64_at(record, layout::CODE_ADDRESS)?),
            name,
            code: after_name.get(..u64_at(record, layout::CODE_SIZE)? as usize)?,
        })
    })
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

fn u64_at(bytes: &[u8], offset: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn map_lines_read_the_same_however_runtimes_write_them() {
        for line in ["7f001000 2a JS:*f a.js:1", "0x00007F001000  0x000000000000002a\tJS:*f a.js:1\r"] {
            let expected = MapLine { address: Address(0x7f00_1000), length: 0x2a, name: b"JS:*f a.js:1" };
            assert_eq!(MapLine::parse(line.as_bytes()), Some(expected));
        }
        assert_eq!(MapLine::parse(b"7f001000 2"), None);
    }

    #[test]
    fn a_file_that_cannot_be_read_is_not_taken_for_a_missing_one() {
        let folder = tempfile::tempdir().unwrap();
        assert!(read_if_present(&folder.path().join("missing")).unwrap().is_empty());
        assert!(read_if_present(folder.path()).unwrap().is_empty());
        // This is a plain file whose start cannot be read, since nothing is mapped at address 0.
        assert!(read_if_present("/proc/self/mem".as_ref()).is_err());
    }
}
