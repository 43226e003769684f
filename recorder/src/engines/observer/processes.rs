//! The code of processes that nobody stops.
//!
//! The `pt` engine holds a thread at its exit until its memory has been read. Here a process may be gone before its
//! records are, so only what outlives it is copied: files, and the vDSO, which is the same in our own process.

use std::sync::Arc;

use ptrec_raw::{CodeSource, Pid, Tid};

use crate::linux::{Maps, Memory, Region, procfs};
use crate::output::{Image, Output};
use crate::perf::our_tid;

const VDSO: &[u8] = b"[vdso]";

/// A process's mappings of code now. Its first thread may have ended, and has none then.
pub fn mapped_code(pid: Pid) -> Vec<Region> {
    let read = |tid| Maps::open(tid).and_then(|maps| maps.read()).ok().filter(|regions| !regions.is_empty());
    let regions = procfs::threads(pid).unwrap_or_default().into_iter().find_map(read).unwrap_or_default();
    regions.into_iter().filter(|region| region.executable && !region.range.start.is_kernel()).collect()
}

/// The vDSO that the kernel gives to every 64-bit program.
pub fn our_vdso() -> Option<Vec<u8>> {
    let region = mapped_code(Pid(our_tid().0)).into_iter().find(|region| region.path == VDSO)?;
    let mut bytes = vec![0; region.length() as usize];
    Memory::open(our_tid()).ok()?.read(region.range.start, &mut bytes).ok().map(|()| bytes)
}

/// A 32-bit program has a different vDSO, below 4 GiB.
pub fn is_64_bit_vdso(region: &Region) -> bool {
    region.path == VDSO && region.range.start.0 > u32::MAX.into()
}

/// Copies mapped files into the recording.
pub struct FileCopier {
    output: Arc<Output>,
    vdso: Option<Arc<Image>>,
}

impl FileCopier {
    pub fn new(output: Arc<Output>) -> Self {
        Self { vdso: our_vdso().and_then(|bytes| output.copy(bytes.as_slice())), output }
    }

    /// Memory may change at any time without a record, so only files are trusted.
    pub fn code(&self, tid: Tid, region: &Region) -> CodeSource {
        let copied = if is_64_bit_vdso(region) {
            self.vdso.clone().map(|image| (image, 0))
        } else if region.writable || region.shared {
            None
        } else {
            region.open(tid).and_then(|file| self.output.copy_file(file)).map(|image| (image, region.offset))
        };
        let Some((image, offset)) = copied else { return CodeSource::Unknown { length: region.length() } };
        let length = region.length().min((image.content.len() as u64).saturating_sub(offset));
        let path = region.path.strip_suffix(b" (deleted)").unwrap_or(&region.path).to_vec();
        CodeSource::Image { image: image.id, offset, length, path }
    }
}
