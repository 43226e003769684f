//! Finds separate debug files, where gdb would.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use ptrec_symbols::DebugFile;
use ptrec_trace::symbols::Symbols;

const SYSTEM_FOLDER: &str = "/usr/lib/debug";

/// A debug file that belongs to its module.
pub(super) struct FoundFile {
    pub bytes: Mmap,
    /// The file with the debug information that it shares with other modules.
    pub supplement: Option<Mmap>,
    pub is_system: bool,
}

/// Searches the user's folders, the module's own and the system's. Files of another build go to `mismatched`.
pub(super) fn find(
    module: &Path,
    symbols: &Symbols,
    folders: &[PathBuf],
    mismatched: &mut Vec<PathBuf>,
) -> Option<FoundFile> {
    let belongs = |bytes: &[u8]| match &symbols.debug_link {
        _ if !symbols.build_id.is_empty() => has_build_id(bytes, &symbols.build_id),
        link => link.as_ref().is_some_and(|(_, crc)| crc32fast::hash(bytes) == *crc),
    };
    for path in candidates(module, symbols, folders) {
        let Some(bytes) = map(&path) else { continue };
        if belongs(&bytes) {
            let supplement = find_supplement(&path, &bytes, folders);
            return Some(FoundFile { bytes, supplement, is_system: path.starts_with(SYSTEM_FOLDER) });
        }
        if folders.iter().any(|folder| path != *folder && path.starts_with(folder)) {
            mismatched.push(path);
        }
    }
    None
}

/// Searches the user's folders and the system's for the kernel's `vmlinux`.
///
/// If none has this build-id, the user's files go to `mismatched`. Without a build-id none can be trusted.
pub(super) fn find_vmlinux(
    build_id: &[u8],
    folders: &[PathBuf],
    mismatched: &mut Vec<PathBuf>,
) -> Option<FoundFile> {
    let roots = |folder: &Path| [folder.to_owned(), folder.join(SYSTEM_FOLDER.trim_start_matches('/'))];
    let mut offered = Vec::new();
    for folder in with_system_folder(folders) {
        for path in roots(folder).iter().flat_map(|root| vmlinux_candidates(root, build_id)) {
            let Some(bytes) = map(&path) else { continue };
            let is_system = folder == Path::new(SYSTEM_FOLDER);
            if !build_id.is_empty() && has_build_id(&bytes, build_id) {
                return Some(FoundFile { bytes, supplement: None, is_system });
            }
            if !is_system && is_named_vmlinux(&path) {
                offered.push(path);
            }
        }
    }
    mismatched.append(&mut offered);
    None
}

/// Debian and Ubuntu have `boot/vmlinux-RELEASE`, Fedora has `lib/modules/RELEASE/vmlinux`, and a build tree `vmlinux`.
fn vmlinux_candidates(folder: &Path, build_id: &[u8]) -> Vec<PathBuf> {
    let entries = |folder: &Path| folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let mut named: Vec<PathBuf> = [folder.to_owned(), folder.join("boot")]
        .iter()
        .flat_map(|folder| entries(folder))
        .filter(|path| is_named_vmlinux(path))
        .collect();
    named.sort();
    let of_releases = entries(&folder.join("lib/modules")).map(|release| release.join("vmlinux"));
    // Debian's are links to the files in `boot`.
    let of_releases = of_releases.filter(|path| named.is_empty() || !path.is_symlink()).collect::<Vec<_>>();
    [folder.to_owned()]
        .into_iter()
        .chain(by_build_id(folder, build_id))
        .chain(named)
        .chain(of_releases)
        .collect()
}

fn is_named_vmlinux(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_bytes();
    name == b"vmlinux" || name == b"vmlinux.debug" || name.starts_with(b"vmlinux-")
}

fn candidates(module: &Path, symbols: &Symbols, folders: &[PathBuf]) -> Vec<PathBuf> {
    let link =
        symbols.debug_link.as_ref().and_then(|(name, _)| Path::new(OsStr::from_bytes(name)).file_name());
    let own_name = module.file_name().unwrap_or_default();
    let mut suffixed = own_name.to_owned();
    suffixed.push(".debug");
    let home = module.parent().unwrap_or(module);

    let mut paths = Vec::new();
    for folder in folders {
        paths.push(folder.clone());
        paths.extend(link.into_iter().chain([&*suffixed, own_name]).map(|name| folder.join(name)));
    }
    for folder in with_system_folder(folders) {
        paths.extend(by_build_id(folder, &symbols.build_id));
        paths.extend(link.map(|link| folder.join(home.strip_prefix("/").unwrap_or(home)).join(link)));
    }
    paths.extend(link.into_iter().flat_map(|link| [home.join(link), home.join(".debug").join(link)]));
    paths.dedup();
    paths
}

fn find_supplement(path: &Path, bytes: &[u8], folders: &[PathBuf]) -> Option<Mmap> {
    let (name, build_id) = DebugFile::parse(bytes)?.supplement()?;
    let by_name = path.parent().map(|folder| folder.join(OsStr::from_bytes(name)));
    let paths = with_system_folder(folders).filter_map(|folder| by_build_id(folder, build_id)).chain(by_name);
    paths.filter_map(|path| map(&path)).find(|bytes| has_build_id(bytes, build_id))
}

fn with_system_folder(folders: &[PathBuf]) -> impl Iterator<Item = &Path> {
    folders.iter().map(PathBuf::as_path).chain([Path::new(SYSTEM_FOLDER)])
}

fn by_build_id(folder: &Path, build_id: &[u8]) -> Option<PathBuf> {
    let (first, rest) = build_id.split_first()?;
    Some(folder.join(format!(".build-id/{first:02x}/{}.debug", hex::encode(rest))))
}

fn has_build_id(bytes: &[u8], build_id: &[u8]) -> bool {
    DebugFile::parse(bytes).is_some_and(|file| file.build_id() == build_id)
}

#[allow(unsafe_code)]
fn map(path: &Path) -> Option<Mmap> {
    let file = path.is_file().then(|| File::open(path).ok())??;
    // SAFETY: linkers and package managers replace debug files, and do not change them in root.
    unsafe { Mmap::map(&file) }.ok()
}
