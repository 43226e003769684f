//! The guest's first file system: this program as init, with its loader and libraries, and kernel modules.
//!
//! Nothing in it is built for the guest, so the engine needs no static binary and no image. The loader must be at the
//! path that the program names. The libraries go into one folder, which `LD_LIBRARY_PATH` names at boot.

use std::collections::BTreeSet;
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::kernel::GuestKernel;

pub const INIT: &str = "/ptrec";
pub const LIBRARIES: &str = "/libraries";
/// Their names sort in the order in which to load them.
pub const MODULES: &str = "/modules";

pub fn build(kernel: &GuestKernel) -> Result<Vec<u8>> {
    let read = |path: &Path| fs::read(path).with_context(|| format!("cannot read {}", path.display()));
    let mut archive = Cpio::default();
    archive.file(Path::new(INIT), &read(Path::new("/proc/self/exe"))?);
    for Library { path, is_loader } in loaded_libraries() {
        let in_libraries = Path::new(LIBRARIES).join(path.file_name().unwrap_or_default());
        archive.file(if is_loader { &path } else { &in_libraries }, &read(&path)?);
    }
    archive.folder(Path::new(MODULES));
    for (position, (name, content)) in kernel.modules()?.iter().enumerate() {
        archive.file(&Path::new(MODULES).join(format!("{position:03}-{name}")), content);
    }
    // An entry with this name ends a cpio archive.
    archive.entry(Path::new("TRAILER!!!"), 0, &[]);
    Ok(archive.bytes)
}

struct Library {
    path: PathBuf,
    is_loader: bool,
}

/// This process's libraries, by the names under which they were asked for.
fn loaded_libraries() -> Vec<Library> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, list: *mut c_void) -> c_int {
        // SAFETY: the loader describes one library, with a C string for its name, and hands our list back.
        let (name, is_loader, list) = unsafe {
            let is_loader = (*info).dlpi_addr == libc::getauxval(libc::AT_BASE);
            (CStr::from_ptr((*info).dlpi_name), is_loader, &mut *list.cast::<Vec<Library>>())
        };
        // The program itself and the vDSO have no path.
        if name.to_bytes().contains(&b'/') {
            list.push(Library { path: OsStr::from_bytes(name.to_bytes()).into(), is_loader });
        }
        0
    }
    let mut list = Vec::<Library>::new();
    // SAFETY: `add` expects this list.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut list).cast()) };
    list
}

/// An archive in cpio's "newc" format.
#[derive(Default)]
struct Cpio {
    bytes: Vec<u8>,
    folders: BTreeSet<PathBuf>,
}

impl Cpio {
    const MAGIC: &[u8] = b"070701";

    fn file(&mut self, path: &Path, content: &[u8]) {
        if let Some(parent) = path.parent() {
            self.folder(parent);
        }
        self.entry(path, libc::S_IFREG | 0o755, content);
    }

    /// Adds a folder and those above it, each once. The kernel makes none by itself.
    fn folder(&mut self, path: &Path) {
        if let Some(parent) = path.parent()
            && self.folders.insert(path.to_owned())
        {
            self.folder(parent);
            self.entry(path, libc::S_IFDIR | 0o755, &[]);
        }
    }

    fn entry(&mut self, path: &Path, mode: u32, content: &[u8]) {
        let name = [path.as_os_str().as_bytes(), &[0]].concat();
        // inode, mode, uid, gid, links, time, size, four device numbers, name size, checksum
        let fields = [0, mode, 0, 0, 1, 0, content.len() as u32, 0, 0, 0, 0, name.len() as u32, 0];
        self.bytes.extend(Self::MAGIC);
        self.bytes.extend(fields.iter().flat_map(|field| format!("{field:08x}").into_bytes()));
        for part in [&name, content] {
            self.bytes.extend(part);
            self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
        }
    }
}
