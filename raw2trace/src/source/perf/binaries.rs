//! Finds the files that a `perf.data` names, and makes sure that they are the ones that ran.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, ensure};
use object::Object;
use ptrec_raw::Address;
use ptrec_raw::perf::{Fields, RawRecord};
use rustc_hash::FxHashMap;

use super::abi::PERF_RECORD_MISC_BUILD_ID_SIZE;
use super::vdso::{self, RecordingMachine};
use crate::memory::{CodeImage, Content, map_file};
use crate::messages::warn;

const VDSO: &[u8] = b"[vdso]";
/// The name under which perf lists and caches a 32-bit process's vDSO.
const VDSO_32: &[u8] = b"[vdso32]";
const LONGEST_BUILD_ID: usize = 20;
/// A process whose vDSO lies below this address is a 32-bit or x32 one, and has another vDSO than ours.
const END_OF_32_BIT_ADDRESSES: Address = Address(1 << 32);

/// Where files are looked for.
pub struct SearchPaths {
    pub symfs: Option<PathBuf>,
    /// When the recording was last written, if it is a file.
    pub recorded: Option<SystemTime>,
}

/// perf's table of build-ids, by path. With `--buildid-mmap` it is empty, and each mapping of a file has its own.
#[derive(Default)]
pub struct BuildIds(FxHashMap<Vec<u8>, Vec<u8>>);

impl BuildIds {
    pub fn add(&mut self, record: RawRecord) -> Option<()> {
        let mut fields = Fields(record.content);
        // After a pid come 20 bytes of id, its length and padding, and then the path.
        let id = fields.skip(4)?.bytes(LONGEST_BUILD_ID + 4)?;
        let has_length = record.misc & PERF_RECORD_MISC_BUILD_ID_SIZE != 0;
        let length = if has_length { id[LONGEST_BUILD_ID].into() } else { LONGEST_BUILD_ID };
        self.0.insert(fields.text().to_vec(), id.get(..length)?.to_vec());
        Some(())
    }
}

pub struct Binaries {
    search: Arc<SearchPaths>,
    /// The machine that made the recording.
    machine: Arc<RecordingMachine>,
    build_ids: BuildIds,
    images: FxHashMap<(Vec<u8>, Vec<u8>), Arc<CodeImage>>,
}

impl Binaries {
    pub fn new(search: SearchPaths, machine: RecordingMachine, build_ids: BuildIds) -> Self {
        Self { search: Arc::new(search), machine: Arc::new(machine), build_ids, images: FxHashMap::default() }
    }

    /// `build_id` is the mapping's own, or nothing.
    pub fn image(&mut self, path: &[u8], build_id: &[u8], address: Address) -> Arc<CodeImage> {
        let path = if path == VDSO && address < END_OF_32_BIT_ADDRESSES { VDSO_32 } else { path };
        let listed = self.build_ids.0.get(path).filter(|_| build_id.is_empty());
        let key = (path.to_vec(), listed.map_or(build_id, Vec::as_slice).to_vec());
        let image = self.images.entry(key).or_insert_with_key(|(path, build_id)| {
            let search = Arc::clone(&self.search);
            let path = path.clone();
            let build_id = build_id.clone();
            match &path[..] {
                // The kernel names anonymous memory `//anon`.
                [b'/', second, ..] if *second != b'/' => {
                    CodeImage::new(move || search.find(&path, &build_id))
                }
                VDSO_32 => CodeImage::new(move || search.find(&path, &build_id)),
                VDSO => {
                    let machine = Arc::clone(&self.machine);
                    CodeImage::new(move || {
                        search.find(&path, &build_id).or_else(|_| our_vdso(&machine, &build_id))
                    })
                }
                _ => CodeImage::absent("generated code is in no file; see `perf inject --jit`"),
            }
        });
        Arc::clone(image)
    }
}

impl SearchPaths {
    fn find(&self, path: &[u8], build_id: &[u8]) -> Result<(PathBuf, Content)> {
        let own = Path::new(OsStr::from_bytes(path));
        let under_symfs = self.symfs.iter().map(|root| root.join(own.strip_prefix("/").unwrap_or(own)));
        let at_path = own.is_absolute().then(|| own.to_owned());
        let mut problem = anyhow!("not found");
        for file in self.cached(build_id).chain(under_symfs).chain(at_path) {
            let Ok(content) = map_file(&file) else { continue };
            let Ok(elf) = object::File::parse((*content).as_ref()) else { continue };
            let found = elf.build_id().ok().flatten().unwrap_or_default();
            let changed = file.metadata().and_then(|about| about.modified()).ok();
            if build_id.is_empty() && file == own && self.recorded.is_some() && changed > self.recorded {
                problem = anyhow!("it has changed since the recording, which has no build-id for it");
            } else if build_id.is_empty() {
                static WARNING: Once = Once::new();
                WARNING.call_once(|| {
                    warn("the recording lacks some build-ids, so those files are taken on trust")
                });
                return Ok((file, content));
            } else if is_same(found, build_id) {
                return Ok((file, content));
            } else {
                let [found, wanted] = [found, build_id].map(hex::encode);
                problem =
                    anyhow!("it was rebuilt: its build-id is {found}, and the one that ran had {wanted}");
            }
        }
        Err(problem)
    }

    /// Where a file with this build-id would be in perf's caches.
    fn cached(&self, build_id: &[u8]) -> impl Iterator<Item = PathBuf> {
        let named = std::env::var_os("PERF_BUILDID_DIR").map(PathBuf::from);
        let homes =
            self.symfs.clone().into_iter().chain(std::env::home_dir()).map(|home| home.join(".debug"));
        let entry = build_id
            .split_first()
            .map(|(first, rest)| format!(".build-id/{first:02x}/{}", hex::encode(rest)));
        let entries =
            named.into_iter().chain(homes).filter_map(move |cache| Some(cache.join(entry.as_ref()?)));
        // In old caches the entry is the file itself.
        entries.flat_map(|entry| [entry.join("elf"), entry.join("vdso"), entry])
    }
}

/// Our own vDSO, if it is the one that ran. It has no file, so its path is empty.
fn our_vdso(recorded_on: &RecordingMachine, build_id: &[u8]) -> Result<(PathBuf, Content)> {
    recorded_on.ensure_like_ours().map_err(|difference| {
        anyhow!(
            "perf's cache has no copy of it, and this machine's will not do: {difference:#}. Convert on the machine \
             that recorded it, or record with --no-buildid-mmap and use `perf archive`"
        )
    })?;
    let image = vdso::ours()?;
    if !build_id.is_empty() {
        let found =
            object::File::parse(image.as_slice())?.build_id()?.context("this machine's has no build-id")?;
        ensure!(
            is_same(found, build_id),
            "perf's cache has no copy of it, and this machine's has another build-id"
        );
    }
    Ok((PathBuf::new(), Arc::new(image)))
}

/// perf cuts long ids, and old versions pad short ones with zeros.
fn is_same(found: &[u8], recorded: &[u8]) -> bool {
    let rest = recorded.strip_prefix(&found[..found.len().min(LONGEST_BUILD_ID)]);
    !found.is_empty() && rest.is_some_and(|rest| rest.iter().all(|byte| *byte == 0))
}
