//! This process's vDSO, for recordings that perf saved none for.
//!
//! The vDSO is in no file. Old versions of perf copy it into their cache and list its build-id. With `--buildid-mmap`,
//! the default in perf 7.3, perf does neither. The kernel gives every 64-bit process the same vDSO, after fitting
//! it to the CPU at boot. So ours is the one that ran if the kernel and the CPU's model are the recording's.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use ptrec_cli::parse_address;
use ptrec_raw::perf::Fields;

const GNU_BUILD_ID_NOTE: u32 = 3;

/// What decides the bytes of a machine's vDSO.
#[derive(Default)]
pub struct RecordingMachine {
    pub kernel_release: Option<String>,
    /// perf leaves it out where it may not read the kernel's addresses.
    pub kernel_build_id: Option<Vec<u8>>,
    /// In perf's form: `GenuineIntel,6,78,3`.
    pub cpu_model: Option<String>,
}

impl RecordingMachine {
    /// Fails, with the difference, unless this is like the machine that we run on.
    pub fn ensure_like_ours(&self) -> Result<()> {
        let release = fs::read_to_string("/proc/sys/kernel/osrelease").context("/proc cannot be read")?;
        let recorded = self.kernel_release.as_ref().context("the recording does not name its kernel")?;
        ensure!(recorded == release.trim(), "it ran under Linux {recorded}, and this is {}", release.trim());
        if let (Some(recorded), Some(ours)) = (&self.kernel_build_id, our_kernel_build_id()) {
            ensure!(*recorded == ours, "it ran under another build of Linux {}", release.trim());
        }
        let recorded = self.cpu_model.as_ref().context("the recording does not name its CPU")?;
        let ours = our_cpu_model().context("/proc/cpuinfo does not name this CPU")?;
        ensure!(*recorded == ours, "it ran on the CPU {recorded}, and this is {ours}");
        Ok(())
    }
}

/// The ELF image that the kernel mapped into this process.
pub fn ours() -> Result<Vec<u8>> {
    let maps = fs::read("/proc/self/maps").context("/proc cannot be read")?;
    let maps = String::from_utf8_lossy(&maps);
    let range = maps.lines().find(|line| line.ends_with(" [vdso]")).and_then(|line| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some(parse_address(start).ok()?..parse_address(end).ok()?)
    });
    let range = range.context("this process has no vDSO")?;
    let mut image = vec![0; (range.end - range.start) as usize];
    File::open("/proc/self/mem")?.read_exact_at(&mut image, range.start)?;
    Ok(image)
}

fn our_cpu_model() -> Option<String> {
    let text = fs::read_to_string("/proc/cpuinfo").ok()?;
    let value_of = |wanted: &str| {
        let mut entries = text.lines().filter_map(|line| line.split_once(':'));
        entries.find(|(key, _)| key.trim() == wanted).map(|(_, value)| value.trim())
    };
    let parts = [value_of("vendor_id")?, value_of("cpu family")?, value_of("model")?, value_of("stepping")?];
    Some(parts.join(","))
}

/// The kernel offers its ELF notes as a file. Each has a name and a content, both padded to four bytes.
fn our_kernel_build_id() -> Option<Vec<u8>> {
    let notes = fs::read("/sys/kernel/notes").ok()?;
    let mut fields = Fields(&notes);
    loop {
        let name_length = fields.u32()? as usize;
        let length = fields.u32()? as usize;
        let kind = fields.u32()?;
        let name = fields.bytes(name_length.next_multiple_of(4))?;
        let content = fields.bytes(length.next_multiple_of(4))?;
        if kind == GNU_BUILD_ID_NOTE && name == b"GNU\0" {
            return Some(content[..length].to_vec());
        }
    }
}
