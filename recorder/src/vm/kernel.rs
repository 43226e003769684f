//! Finding a Linux kernel for the guest, and the modules that it needs to reach the user's files.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail, ensure};
use object::{Object, ObjectSection};

const NEEDED_MODULES: [&str; 5] = ["virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay"];
const HOW_TO_GET_ONE: &str = "Install the package linux-image-amd64 (on Ubuntu, linux-image-generic), \
    or unpack it anywhere with `dpkg -x` and give its boot/vmlinuz-* to --vm-kernel";

pub struct Kernel {
    pub image: PathBuf,
    pub release: String,
    modules: PathBuf,
    /// Each needed module that is not built in has a file here, under the name that others depend on.
    module_files: HashMap<String, PathBuf>,
    built_in: HashSet<String>,
}

impl Kernel {
    /// The kernel that the user named, or else the newest usable one that is installed or unpacked in `cache`.
    pub fn find(named: Option<&Path>, cache: Option<&Path>) -> Result<Self> {
        if let Some(image) = named {
            return Self::open(image).with_context(|| format!("cannot use the kernel {}", image.display()));
        }
        let mut refusals = String::new();
        for folder in [Some("/boot".into()), cache.map(|cache| cache.join("kernel/boot"))].iter().flatten() {
            for image in images_in(folder) {
                match Self::open(&image) {
                    Ok(kernel) => return Ok(kernel),
                    Err(error) => refusals += &format!("\n  {}: {error:#}", image.display()),
                }
            }
        }
        bail!("there is no kernel for the guest. {HOW_TO_GET_ONE}{refusals}")
    }

    fn open(image: &Path) -> Result<Self> {
        let image = std::path::absolute(image)?;
        let release = release_of(&image)?;
        let real = image.canonicalize()?;
        let places = [&image, &real].map(|file| ["../lib", "../usr/lib"].map(|lib| file.with_file_name(lib)));
        let mut folders = places.as_flattened().iter().map(|lib| lib.join("modules").join(&release));
        let modules = folders
            .find(|folder| folder.is_dir())
            .with_context(|| format!("its modules are not beside it, in ../lib/modules/{release}"))?;
        let list =
            |name| fs::read_to_string(modules.join(name)).with_context(|| format!("cannot read its {name}"));
        let module_files =
            list("modules.order")?.lines().map(|file| (module_name(file), modules.join(file))).collect();
        let built_in = list("modules.builtin")?.lines().map(module_name).collect();
        let kernel = Self { image, release, modules, module_files, built_in };
        for name in NEEDED_MODULES {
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
        let missing = || anyhow!("{} has no module {name}; cloud kernels lack it", self.modules.display());
        files.find(|file| file.is_file()).map(Some).ok_or_else(missing)
    }

    /// The needed modules, each after those that it depends on.
    pub fn modules(&self) -> Result<Vec<(String, Vec<u8>)>> {
        let (mut seen, mut ordered) = (HashSet::new(), Vec::new());
        for name in NEEDED_MODULES {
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
        let Some(file) = self.module_file(name)?.filter(|_| seen.insert(name.to_owned())) else {
            return Ok(());
        };
        let unreadable = || format!("cannot read the module {}", file.display());
        let content = unpack(&file).with_context(unreadable)?;
        for dependency in dependencies(&content).with_context(unreadable)? {
            self.add_module(&dependency, seen, ordered)?;
        }
        ordered.push((name.to_owned(), content));
        Ok(())
    }
}

/// Kernel images, newest first.
fn images_in(folder: &Path) -> Vec<PathBuf> {
    let names =
        fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|e| e.file_name().into_string().ok());
    let mut names: Vec<String> = names.filter(|name| name.starts_with("vmlinuz-")).collect();
    names.sort_by_cached_key(|name| {
        name.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok()).collect::<Vec<u64>>()
    });
    names.iter().rev().map(|name| folder.join(name)).collect()
}

/// Reads the release from the header that Linux's x86 boot protocol defines.
fn release_of(image: &Path) -> Result<String> {
    let mut setup = Vec::new();
    File::open(image)?.take(1 << 17).read_to_end(&mut setup)?;
    let release = || {
        let &[b'H', b'd', b'r', b'S', .., low, high] = setup.get(0x202..0x210)? else { return None };
        let version = setup.get(0x200 + usize::from(u16::from_le_bytes([low, high]))..)?;
        str::from_utf8(version.split(|&byte| byte == b' ' || byte == 0).next()?).ok()
    };
    Ok(release().context("it is not a Linux boot image, such as /boot/vmlinuz-*")?.to_owned())
}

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
