//! Finding a Linux kernel for the guest, and the modules that it needs to reach the user's files.
//!
//! Any distribution's kernel will do, installed or only unpacked. An unpacked package lacks what `depmod` would write,
//! and the guest has no `modprobe`. So the modules are found, unpacked and put in order here, from the files that every
//! package has.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail, ensure};
use object::{Object, ObjectSection};

use super::disk::FileSystem;

const BASIC_MODULES: [&str; 5] = ["virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay"];
/// Older kernels' file systems ask the crypto API for their checksum, so no module names these as dependencies.
/// Newer kernels do not have them.
const CHECKSUM_MODULES: [&str; 2] = ["crc32c_generic", "crc32c_intel"];
/// Where the folders of modules are, under the root of a system or of an unpacked package.
const MODULE_FOLDERS: [&str; 2] = ["lib/modules", "usr/lib/modules"];
const HOW_TO_GET_ONE: &str = "Install the package linux-image-amd64 (on Ubuntu, linux-image-generic), \
    or unpack a kernel's packages into one folder with `dpkg -x` and give its vmlinuz to --vm-kernel";

pub struct GuestKernel {
    pub image: PathBuf,
    pub release: String,
    /// The folder of its modules.
    modules: PathBuf,
    /// Each needed module that is not built in has a file here, under the name that others depend on.
    module_files: HashMap<String, PathBuf>,
    built_in: HashSet<String>,
    /// The modules that the guest loads, with those that they depend on.
    needed: Vec<&'static str>,
}

impl GuestKernel {
    /// The kernel that the user named, or else the newest usable one that is installed or unpacked in `cache`.
    pub fn find(named: Option<&Path>, cache: Option<&Path>, disk: Option<FileSystem>) -> Result<Self> {
        if let Some(image) = named {
            return Self::open(image, disk)
                .with_context(|| format!("cannot use the kernel {}", image.display()));
        }
        let mut refusals = String::new();
        for root in [Some("/".into()), cache.map(|cache| cache.join("kernel"))].iter().flatten() {
            for image in images_under(root) {
                match Self::open(&image, disk) {
                    Ok(kernel) => return Ok(kernel),
                    Err(error) => refusals += &format!("\n  {}: {error:#}", image.display()),
                }
            }
        }
        bail!("there is no kernel for the guest. {HOW_TO_GET_ONE}{refusals}")
    }

    fn open(image: &Path, disk: Option<FileSystem>) -> Result<Self> {
        let image = std::path::absolute(image)?;
        let release = release_of(&image)?;
        let modules = find_modules(&image, &release)?;
        let list = |name| {
            fs::read_to_string(modules.join(name)).with_context(|| {
                let file = modules.join(name);
                format!(
                    "cannot read {}, which Debian may keep in the package linux-base-{release}",
                    file.display()
                )
            })
        };
        let module_files: HashMap<_, _> =
            list("modules.order")?.lines().map(|file| (module_name(file), modules.join(file))).collect();
        let built_in = list("modules.builtin")?.lines().map(module_name).collect();
        let mut needed = BASIC_MODULES.to_vec();
        if let Some(file_system) = disk {
            needed.extend(CHECKSUM_MODULES.into_iter().filter(|name| module_files.contains_key(*name)));
            needed.extend(["virtio_blk", file_system.name()]);
        }
        let kernel = Self { image, release, modules, module_files, built_in, needed };
        for name in &kernel.needed {
            kernel.module_file(name)?;
        }
        Ok(kernel)
    }

    /// The file of a module, or `None` if it is built in.
    fn module_file(&self, name: &str) -> Result<Option<PathBuf>> {
        if self.built_in.contains(name) {
            return Ok(None);
        }
        let mut files = self.module_files.get(name).into_iter().flat_map(|plain| {
            ["ko", "ko.xz", "ko.zst", "ko.gz"].map(|extension| plain.with_extension(extension))
        });
        let hint = if name.starts_with("9p") { "; cloud kernels lack it" } else { "" };
        let missing = || anyhow!("{} has no module {name}{hint}", self.modules.display());
        files.find(|file| file.is_file()).map(Some).ok_or_else(missing)
    }

    /// The names and contents of the needed modules, each after those that it depends on.
    pub fn modules(&self) -> Result<Vec<(String, Vec<u8>)>> {
        let mut seen = HashSet::new();
        let mut ordered = Vec::new();
        for name in &self.needed {
            self.add_module(name, &mut seen, &mut ordered)?;
        }
        Ok(ordered)
    }

    fn add_module(
        &self,
        name: &str,
        seen: &mut HashSet<String>,
        ordered: &mut Vec<(String, Vec<u8>)>,
    ) -> Result<()> {
        let Some(file) = self.module_file(name)? else { return Ok(()) };
        if !seen.insert(name.to_owned()) {
            return Ok(());
        }
        let unreadable = || format!("cannot read the module {}", file.display());
        let content = unpack(&file).with_context(unreadable)?;
        for dependency in dependencies(&content).with_context(unreadable)? {
            self.add_module(&dependency, seen, ordered)?;
        }
        ordered.push((name.to_owned(), content));
        Ok(())
    }
}

/// The kernel images of a system or of unpacked packages, newest first.
///
/// An image is `boot/vmlinuz-RELEASE`, or `vmlinuz` in the folder of the release's modules. Newer packages hold
/// only the second, and their installation copies it to the first.
fn images_under(root: &Path) -> Vec<PathBuf> {
    let names_in = |folder: &str| {
        let entries = fs::read_dir(root.join(folder)).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok())
    };
    let mut images = Vec::new();
    for name in names_in("boot") {
        if let Some(release) = name.strip_prefix("vmlinuz-") {
            images.push((release.to_owned(), root.join("boot").join(&name)));
        }
    }
    for folder in MODULE_FOLDERS {
        for release in names_in(folder) {
            let image = root.join(folder).join(&release).join("vmlinuz");
            // The two folders are often one.
            if image.is_file() && !images.iter().any(|(_, other)| is_same_file(other, &image)) {
                images.push((release, image));
            }
        }
    }
    images.sort_by_cached_key(|(release, _)| {
        let numbers = release.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok());
        Reverse(numbers.collect::<Vec<u64>>())
    });
    images.into_iter().map(|(_, image)| image).collect()
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    matches!((one.canonicalize(), other.canonicalize()), (Ok(one), Ok(other)) if one == other)
}

/// The folder of a kernel's modules. The image may be a link, and then either end of it may be beside them.
fn find_modules(image: &Path, release: &str) -> Result<PathBuf> {
    let mut candidates = Vec::new();
    for file in [image.to_owned(), image.canonicalize()?] {
        let Some(folder) = file.parent() else { continue };
        if folder.ends_with(release) {
            candidates.push(folder.to_owned());
        }
        candidates.extend(MODULE_FOLDERS.map(|modules| folder.join("..").join(modules).join(release)));
    }
    let found = candidates.into_iter().find(|folder| folder.is_dir());
    found.with_context(|| format!("its modules are neither beside it nor in ../lib/modules/{release}"))
}

/// Reads the release from the header that Linux's x86 boot protocol defines.
fn release_of(image: &Path) -> Result<String> {
    /// The magic number `HdrS`, and at the end of these bytes the field `kernel_version`.
    const HEADER: Range<usize> = 0x202..0x210;
    /// That field is the offset of the version's text, less this.
    const VERSION_BASE: usize = 0x200;
    /// The field has 16 bits, so the text is well within this much of the file.
    const SETUP_BYTES: u64 = 1 << 17;

    let mut setup = Vec::new();
    File::open(image)?.take(SETUP_BYTES).read_to_end(&mut setup)?;
    let release = || {
        let &[b'H', b'd', b'r', b'S', .., low, high] = setup.get(HEADER)? else { return None };
        let version = setup.get(VERSION_BASE + usize::from(u16::from_le_bytes([low, high]))..)?;
        str::from_utf8(version.split(|&byte| byte == b' ' || byte == 0).next()?).ok()
    };
    Ok(release().context("it is not a Linux boot image, such as /boot/vmlinuz-*")?.to_owned())
}

/// The kernel treats `-` and `_` in a name alike.
fn module_name(file: &str) -> String {
    Path::new(file).file_stem().unwrap_or_default().to_string_lossy().replace('-', "_")
}

fn unpack(file: &Path) -> Result<Vec<u8>> {
    let tool = match file.extension().and_then(|extension| extension.to_str()) {
        Some("xz") => "xz",
        Some("zst") => "zstd",
        Some("gz") => "gzip",
        _ => return Ok(fs::read(file)?),
    };
    let mut command =
        Command::new(super::qemu::find_tool(tool).with_context(|| format!("{tool} is not installed"))?);
    let output = command.arg("-dc").arg(file).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(output.stdout)
}

/// An unpacked package has no `modules.dep`, so ask the module itself.
fn dependencies(module: &[u8]) -> Result<Vec<String>> {
    let info =
        object::File::parse(module)?.section_by_name(".modinfo").context("it has no .modinfo")?.data()?;
    let info = String::from_utf8_lossy(info);
    let list = info.split('\0').find_map(|field| field.strip_prefix("depends=")).unwrap_or_default();
    Ok(list.split_terminator(',').map(|name| name.replace('-', "_")).collect())
}
