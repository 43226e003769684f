//! A traced process's memory.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use ptrec_raw::{Address, Tid};

use super::{gone, procfs};

/// Reads and writes one address space whatever its protection, for as long as any thread uses it.
pub struct Memory(File);

impl Memory {
    pub fn open(tid: Tid) -> io::Result<Self> {
        File::options().read(true).write(true).open(procfs::path(tid, "mem")).map(Self)
    }

    /// Fills as much of the buffer as is mapped, and returns that part.
    pub fn read_some<'a>(&self, address: Address, buffer: &'a mut [u8]) -> &'a [u8] {
        let length = self.0.read_at(buffer, address.0).unwrap_or(0);
        &buffer[..length]
    }

    pub fn read(&self, address: Address, buffer: &mut [u8]) -> io::Result<()> {
        // The file ends only when the address space has.
        self.0
            .read_exact_at(buffer, address.0)
            .map_err(|e| if e.kind() == io::ErrorKind::UnexpectedEof { gone() } else { e })
    }

    pub fn read_array<const N: usize>(&self, address: Address) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read(address, &mut bytes).map(|()| bytes)
    }

    pub fn read_word(&self, address: Address) -> io::Result<u64> {
        self.read_array(address).map(u64::from_le_bytes)
    }

    /// A C string no longer than a path.
    pub fn read_string(&self, address: Address) -> Vec<u8> {
        let mut buffer = [0; libc::PATH_MAX as usize];
        self.read_some(address, &mut buffer).iter().copied().take_while(|&byte| byte != 0).collect()
    }

    pub fn write(&self, address: Address, bytes: &[u8]) -> io::Result<()> {
        self.0
            .write_all_at(bytes, address.0)
            .map_err(|e| if e.kind() == io::ErrorKind::WriteZero { gone() } else { e })
    }
}
