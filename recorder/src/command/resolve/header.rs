//! What a recording says about the machine that made it, and about how it was made.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use ptrec_raw::{Hardware, Header, RecordedSettings, digest_of_variable};

use crate::command::flags::{EngineName, Flags};
use crate::engines::vm::MOUNT_POINT;

/// A header for a recording that this engine makes here.
pub fn describe(engine: EngineName, flags: &Flags) -> Header {
    Header {
        engine: engine.to_string(),
        command: flags.command.iter().map(|word| word.as_bytes().to_vec()).collect(),
        facts: machine_facts(),
        is_filtered: flags.only.is_some(),
        has_addresses: flags.memory,
        settings: Some(recorded_settings(engine, flags)),
        ..Header::default()
    }
}

/// A header for a recording by a PT unit, real or emulated. [`set_hardware`] completes it.
pub fn describe_with_unit(flags: &Flags) -> Header {
    let engine = if flags.engine == EngineName::Vm { EngineName::Vm } else { EngineName::Pt };
    let mut header = describe(engine, flags);
    if let Some(version) = &flags.vm.vm_inside {
        header.facts.push(("emulated".to_owned(), format!("QEMU {version}")));
        if let Some(file_system) = flags.vm.disk() {
            header.facts.push(("disk".to_owned(), format!("{} at {MOUNT_POINT}", file_system.name())));
        }
    }
    header
}

/// Says how the unit is set up, and with that which code the recording has.
pub fn set_hardware(header: &mut Header, hardware: Hardware) {
    let settings = header.settings.get_or_insert_default();
    settings.has_user_code = hardware.user;
    settings.has_kernel_code = hardware.kernel;
    settings.only_syscalls.clone_from(&hardware.only_syscalls);
    header.hardware = Some(hardware);
}

/// The fact that tells people why a recording has no kernel code.
pub const NO_KERNEL_CODE: &str = "no-kernel-code";

/// Reports show the reason to a user who asks for kernel code.
pub fn explain_missing_kernel_code(header: &mut Header, reason: String) {
    header.facts.push((NO_KERNEL_CODE.to_owned(), reason));
}

/// These are only for people to read, so one that cannot be found is left out.
fn machine_facts() -> Vec<(String, String)> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let about_cpu =
        |key: &str| cpuinfo.lines().find_map(|line| Some(line.strip_prefix(key)?.split_once(':')?.1));
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").ok();
    let facts = [
        ("kernel", kernel.as_deref()),
        ("cpu", about_cpu("model name")),
        ("cpu-features", about_cpu("flags")),
    ];
    facts.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?.trim().to_owned()))).collect()
}

fn recorded_settings(engine: EngineName, flags: &Flags) -> RecordedSettings {
    RecordedSettings {
        is_attached: flags.pid.is_some(),
        is_whole_machine: flags.observer.is_whole_machine(),
        start_at: flags.start_at.clone(),
        stop_at: flags.stop_at.clone(),
        duration_nanos: flags.duration.map(|duration| duration.as_nanos().try_into().unwrap_or(u64::MAX)),
        max_size: flags.max_size,
        // Only the supervisor can tell, once it has seen the program.
        obeys_marks: false,
        takes_snapshots: flags.snapshot.is_some(),
        only: flags.only.clone(),
        cpuid: flags.cpuid_level().map(|level| level.to_string()),
        is_repeatable: flags.repeatable,
        is_emulated: flags.vm.vm_inside.is_some(),
        has_user_code: engine != EngineName::None,
        has_kernel_code: false,
        only_syscalls: Vec::new(),
        environment: (!flags.command.is_empty()).then(|| environment(flags)),
    }
}

/// The command inherits our environment, with the variables of the user that it runs as.
fn environment(flags: &Flags) -> Vec<(Vec<u8>, u16)> {
    let of_user = flags.run_as.iter().flat_map(|user| user.variables.clone());
    let mut digests = BTreeMap::new();
    for (name, value) in std::env::vars_os().chain(of_user) {
        digests.insert(name.as_bytes().to_vec(), digest_of_variable(name.as_bytes(), value.as_bytes()));
    }
    digests.into_iter().collect()
}
