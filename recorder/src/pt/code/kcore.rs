//! The running kernel's memory and symbols. The kernel patches itself at boot and after, so its file will not do.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use object::elf::{FileHeader64, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian, ReadRef};
use ptrec_raw::Address;

use crate::pt::obstacle::Obstacle;

const HEADERS_LENGTH: usize = 256 << 10;

/// `/proc/kcore`: an ELF core file whose segments span terabytes.
pub struct KernelMemory {
    file: File,
    /// Addresses, and the offset in the file at which they begin.
    segments: Vec<(Range<Address>, u64)>,
}

impl KernelMemory {
    pub fn open() -> Result<Self, Obstacle> {
        let memory = Self::open_kcore().map_err(|error| Obstacle::from_kcore(&error))?;
        let symbols =
            File::open("/proc/kallsyms").map(|file| BufReader::new(file).lines().map_while(Result::ok));
        // Per-CPU variables come first, and the first of them really is at 0.
        if !symbols.is_ok_and(|lines| lines.take(100).any(|line| !line.starts_with("0000000000000000"))) {
            return Err(Obstacle::new(
                "/proc/kallsyms hides the kernel's addresses",
                "use sudo, and run `sudo sysctl kernel.kptr_restrict=1`",
            ));
        }
        Ok(memory)
    }

    fn open_kcore() -> io::Result<Self> {
        let (file, mut headers) = (File::open("/proc/kcore")?, vec![0; HEADERS_LENGTH]);
        let length = file.read_at(&mut headers, 0)?;
        let segments = segments(&headers[..length]).map_err(|_| io::Error::other("it is not a core file"))?;
        Ok(Self { file, segments })
    }

    /// The addresses of modules, BPF programs and trampolines, which follow the kernel's own.
    pub fn module_area(&self, text: Address) -> Option<Range<Address>> {
        let later = self.segments.iter().map(|(range, _)| range).filter(|range| range.start > text);
        later.min_by_key(|range| range.start).cloned()
    }

    /// Unmapped memory reads as zeros.
    pub fn read(&self, range: Range<Address>) -> io::Result<Vec<u8>> {
        let holds = |segment: &Range<Address>| segment.start <= range.start && range.end <= segment.end;
        let (segment, offset) =
            self.segments.iter().find(|(segment, _)| holds(segment)).ok_or(io::ErrorKind::NotFound)?;
        let mut bytes = vec![0; range.end.0.saturating_sub(range.start.0) as usize];
        self.file.read_exact_at(&mut bytes, offset + (range.start.0 - segment.start.0)).map(|()| bytes)
    }
}

fn segments<'a>(headers: impl ReadRef<'a>) -> object::Result<Vec<(Range<Address>, u64)>> {
    let all = FileHeader64::<LittleEndian>::parse(headers)?.program_headers(LittleEndian, headers)?;
    let loads = all.iter().filter(|header| header.p_type(LittleEndian) == PT_LOAD).map(|header| {
        let start = Address(header.p_vaddr(LittleEndian));
        (start..start.plus(header.p_memsz(LittleEndian)), header.p_offset(LittleEndian))
    });
    Ok(loads.collect())
}

/// What `/proc/kallsyms` says about code.
pub struct Symbols {
    pub lines: String,
    pub text: Range<Address>,
    pub highest: Address,
}

impl Symbols {
    pub fn read() -> io::Result<Self> {
        let all = fs::read_to_string("/proc/kallsyms")?;
        let lines =
            all.split_inclusive('\n').filter(|line| matches!(line.get(17..18), Some("t" | "T" | "w" | "W")));
        let lines: String = lines.collect();
        let address = |line: &str| u64::from_str_radix(line.get(..16)?, 16).ok().map(Address);
        let find = |name: &str| {
            let line = lines.lines().find(|line| line.get(19..) == Some(name));
            line.and_then(address).ok_or_else(|| io::Error::other(format!("/proc/kallsyms has no {name}")))
        };
        let text = find("_stext")?..find("_etext")?;
        let highest = lines.lines().rev().take_while(|line| line.ends_with(']')).filter_map(address).max();
        Ok(Self { highest: highest.unwrap_or(text.end), text, lines })
    }
}

/// The loaded modules: name and addresses.
pub fn modules() -> Vec<(String, Range<Address>)> {
    let parse = |line: &str| {
        let [name, size, _users, _dependencies, _state, start, ..] = line.split(' ').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let start = Address(u64::from_str_radix(start.strip_prefix("0x")?, 16).ok()?);
        Some((name.to_owned(), start..start.plus(size.parse().ok()?)))
    };
    fs::read_to_string("/proc/modules").unwrap_or_default().lines().filter_map(parse).collect()
}
