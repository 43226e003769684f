//! The running kernel's memory. The kernel patches itself at boot and after, so its file will not do.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use object::elf::{FileHeader64, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian, ReadRef};
use ptrec_raw::Address;
use ptrec_x86::PAGE_SIZE;

use super::kallsyms;
use super::pages::is_free;
use crate::perf::unavailable::Unavailable;

/// How much of the file is read to find its program headers.
const HEADERS_LENGTH: usize = 256 << 10;

/// `/proc/kcore`: an ELF core file whose segments span terabytes.
pub struct Kcore {
    file: File,
    segments: Vec<LoadSegment>,
}

/// A `PT_LOAD` header.
struct LoadSegment {
    addresses: Range<Address>,
    file_offset: u64,
}

impl Kcore {
    /// Also checks that `/proc/kallsyms` is usable, since only that says where in the file the code is.
    pub fn open() -> Result<Self, Unavailable> {
        let kcore = Self::open_file().map_err(|error| Unavailable::from_kcore(&error))?;
        if !kallsyms::shows_addresses() {
            return Err(Unavailable::new(
                "/proc/kallsyms hides the kernel's addresses",
                "use sudo, and run `sudo sysctl kernel.kptr_restrict=1`",
            ));
        }
        Ok(kcore)
    }

    fn open_file() -> io::Result<Self> {
        let file = File::open("/proc/kcore")?;
        let mut headers = vec![0; HEADERS_LENGTH];
        let length = file.read_at(&mut headers, 0)?;
        let segments = segments(&headers[..length]).map_err(|_| io::Error::other("it is not a core file"))?;
        Ok(Self { file, segments })
    }

    /// The addresses of modules, BPF programs and trampolines, which follow the kernel's own.
    pub(super) fn module_area(&self, text: Address) -> Option<Range<Address>> {
        let later = self.segments.iter().map(|segment| &segment.addresses).filter(|range| range.start > text);
        later.min_by_key(|range| range.start).cloned()
    }

    /// Reads whole pages, of which some may be unmapped. Those give zeros. `marker` is a page of the kernel's text.
    pub(super) fn read_sparse(&self, pages: Range<Address>, marker: Address) -> io::Result<Vec<u8>> {
        read_sparse(|range| self.read(range), pages, marker)
    }

    /// Reads addresses that lie in one segment.
    pub(super) fn read(&self, range: Range<Address>) -> io::Result<Vec<u8>> {
        let holds = |addresses: &Range<Address>| addresses.start <= range.start && range.end <= addresses.end;
        let segment =
            self.segments.iter().find(|segment| holds(&segment.addresses)).ok_or(io::ErrorKind::NotFound)?;
        let mut bytes = vec![0; range.end.0.saturating_sub(range.start.0) as usize];
        self.file
            .read_exact_at(&mut bytes, segment.file_offset + (range.start.0 - segment.addresses.start.0))?;
        Ok(bytes)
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
        let marker = read(marker..marker.plus(PAGE_SIZE))?;
        let rest = read(pages.start.plus(bytes.len() as u64)..pages.end)?;
        let mut previous = marker.as_slice();
        for page in rest.chunks(PAGE_SIZE as usize) {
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

fn segments<'a>(headers: impl ReadRef<'a>) -> object::Result<Vec<LoadSegment>> {
    let all = FileHeader64::<LittleEndian>::parse(headers)?.program_headers(LittleEndian, headers)?;
    let loads = all.iter().filter(|header| header.p_type(LittleEndian) == PT_LOAD).map(|header| {
        let start = Address(header.p_vaddr(LittleEndian));
        LoadSegment {
            addresses: start..start.plus(header.p_memsz(LittleEndian)),
            file_offset: header.p_offset(LittleEndian),
        }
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
                let pages = &memory[(range.start.0 / PAGE_SIZE) as usize..(range.end.0 / PAGE_SIZE) as usize];
                let page = |content: &Option<u8>| {
                    buffer.set(content.unwrap_or(if repeats { buffer.get() } else { 0 }));
                    [buffer.get(); PAGE_SIZE as usize]
                };
                Ok(pages.iter().flat_map(page).collect())
            };
            let bytes = read_sparse(read, Address(PAGE_SIZE)..Address(8 * PAGE_SIZE), Address(0)).unwrap();
            assert_eq!(
                bytes.into_iter().step_by(PAGE_SIZE as usize).collect::<Vec<_>>(),
                [0, 1, 0, 0, 2, 2, 0]
            );
        }
    }
}
