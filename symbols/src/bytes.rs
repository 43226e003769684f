//! An ELF file, of which a recording may hold only parts.

use std::ops::Range;

use object::ReadRef;

pub(crate) type File<'a> = object::File<'a, ElfBytes<'a>>;

/// The bytes of an ELF file. Reading those that are not held fails, as it does beyond the end.
#[derive(Clone, Copy, Debug)]
pub struct ElfBytes<'a> {
    bytes: &'a [u8],
    /// `None` if all are.
    held: Option<&'a [Range<u64>]>,
}

impl<'a> ElfBytes<'a> {
    /// A whole file.
    pub fn whole(bytes: &'a [u8]) -> Self {
        Self { bytes, held: None }
    }

    /// A file of which only these ranges count. They are in order, and do not touch.
    pub fn partial(bytes: &'a [u8], held: &'a [Range<u64>]) -> Self {
        Self { bytes, held: Some(held) }
    }

    /// The bytes from an offset up to the next one that is not held.
    pub fn starting_at(self, offset: u64) -> Option<&'a [u8]> {
        let end = match self.held {
            None => self.bytes.len() as u64,
            Some(held) => {
                held.get(held.partition_point(|range| range.end <= offset))
                    .filter(|it| it.start <= offset)?
                    .end
            }
        };
        self.bytes.get(offset as usize..end as usize)
    }
}

impl<'a> ReadRef<'a> for ElfBytes<'a> {
    fn len(self) -> Result<u64, ()> {
        Ok(self.bytes.len() as u64)
    }

    fn read_bytes_at(self, offset: u64, size: u64) -> Result<&'a [u8], ()> {
        self.starting_at(offset).unwrap_or_default().read_bytes_at(0, size)
    }

    fn read_bytes_at_until(self, range: Range<u64>, delimiter: u8) -> Result<&'a [u8], ()> {
        self.read_bytes_at(range.start, range.end.checked_sub(range.start).ok_or(())?)?
            .read_bytes_at_until(0..range.end - range.start, delimiter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_not_held_cannot_be_read() {
        let bytes = ElfBytes::partial(b"ab\0\0\0fg\0", &[0..3, 5..8]);
        assert_eq!(bytes.read_bytes_at(5, 2), Ok(&b"fg"[..]));
        assert_eq!(bytes.read_bytes_at_until(0..3, 0), Ok(&b"ab"[..]));
        for (offset, size) in [(0, 4), (3, 1), (4, 2), (7, 2), (u64::MAX, 1)] {
            assert_eq!(bytes.read_bytes_at(offset, size), Err(()));
        }
    }
}
