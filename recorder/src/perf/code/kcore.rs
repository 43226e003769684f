//! The running kernel's memory. The kernel patches itself at boot and after, so its file will not do.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use object::elf::{FileHeader64, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian, ReadRef};
use ptrec_raw::Address;

use super::pages::is_free;
use crate::linux::PAGE;
use crate::perf::obstacle::Obstacle;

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

    /// Reads whole pages, of which some may be unmapped. Those give zeros. `marker` is a page of the kernel's text.
    pub fn read_sparse(&self, pages: Range<Address>, marker: Address) -> io::Result<Vec<u8>> {
        read_sparse(|range| self.read(range), pages, marker)
    }

    pub fn read(&self, range: Range<Address>) -> io::Result<Vec<u8>> {
        let holds = |segment: &Range<Address>| segment.start <= range.start && range.end <= segment.end;
        let (segment, offset) =
            self.segments.iter().find(|(segment, _)| holds(segment)).ok_or(io::ErrorKind::NotFound)?;
        let mut bytes = vec![0; range.end.0.saturating_sub(range.start.0) as usize];
        self.file.read_exact_at(&mut bytes, offset + (range.start.0 - segment.start.0)).map(|()| bytes)
    }
}

/// Newer kernels give zeros for an unmapped page. Linux 6.1 may instead repeat the page that was read last, from a
/// buffer that it does not clear. So a marker page is read first, and a repeat of that one is surely unmapped. Where
/// any other page is repeated, the rest is read again after the marker.
fn read_sparse(
    read: impl Fn(Range<Address>) -> io::Result<Vec<u8>>,
    pages: Range<Address>,
    marker: Address,
) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while pages.start.plus(bytes.len() as u64) < pages.end {
        let marker = read(marker..marker.plus(PAGE))?;
        let rest = read(pages.start.plus(bytes.len() as u64)..pages.end)?;
        let mut previous = marker.as_slice();
        for page in rest.chunks(PAGE as usize) {
            if page == marker {
                bytes.resize(bytes.len() + page.len(), 0);
            } else if page == previous && !is_free(page) {
                break;
            } else {
                bytes.extend_from_slice(page);
            }
            previous = page;
        }
    }
    Ok(bytes)
}

fn segments<'a>(headers: impl ReadRef<'a>) -> object::Result<Vec<(Range<Address>, u64)>> {
    let all = FileHeader64::<LittleEndian>::parse(headers)?.program_headers(LittleEndian, headers)?;
    let loads = all.iter().filter(|header| header.p_type(LittleEndian) == PT_LOAD).map(|header| {
        let start = Address(header.p_vaddr(LittleEndian));
        (start..start.plus(header.p_memsz(LittleEndian)), header.p_offset(LittleEndian))
    });
    Ok(loads.collect())
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn an_unmapped_page_is_zeros_even_where_the_kernel_repeats_the_page_before() {
        // Each page is filled with one byte, and the first is the marker.
        let memory = [Some(9), None, Some(1), None, None, Some(2), Some(2), None];
        for repeats in [false, true] {
            let buffer = Cell::new(0);
            let read = |range: Range<Address>| {
                let pages = &memory[(range.start.0 / PAGE) as usize..(range.end.0 / PAGE) as usize];
                let page = |content: &Option<u8>| {
                    buffer.set(content.unwrap_or(if repeats { buffer.get() } else { 0 }));
                    [buffer.get(); PAGE as usize]
                };
                Ok(pages.iter().flat_map(page).collect())
            };
            let bytes = read_sparse(read, Address(PAGE)..Address(8 * PAGE), Address(0)).unwrap();
            assert_eq!(bytes.into_iter().step_by(PAGE as usize).collect::<Vec<_>>(), [0, 1, 0, 0, 2, 2, 0]);
        }
    }
}
