//! What a recording says about the machine that made it, and about how it was made.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use ptrec_raw::{Header, Settings, digest_of_variable};

use crate::options::{EngineName, Options};

/// The features that `--repeatable` shows the program, unless `--cpuid` names others.
const REPEATABLE_LEVEL: &str = "x86-64-v2";

pub use crate::linux::tsc::now; // TEMPORARY

/// A header for a recording made here.
pub fn header(engine: EngineName, options: &Options) -> Header {
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let about_cpu =
        |key: &str| cpu.lines().find_map(|line| line.strip_prefix(key)?.split_once(':')).map(|(_, v)| v);
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").ok();
    let facts = [
        ("kernel", kernel.as_deref()),
        ("cpu", about_cpu("model name")),
        ("cpu-features", about_cpu("flags")),
    ];
    Header {
        engine: engine.as_str(),
        command: options.command.iter().map(|word| word.as_bytes().to_vec()).collect(),
        facts: facts
            .iter()
            .filter_map(|(key, value)| Some(((*key).to_owned(), (*value)?.trim().to_owned())))
            .collect(),
        is_filtered: options.only.is_some(),
        settings: Some(settings(engine, options)),
        ..Header::default()
    }
}

/// Which code a PT unit traces is settled later, so `Output::create` fills that in.
fn settings(engine: EngineName, options: &Options) -> Settings {
    let given_level = options.cpuid.map(|level| level.to_string());
    Settings {
        is_attached: options.pid.is_some(),
        is_whole_machine: options.observer.is_whole_machine(),
        start_at: options.start_at.clone(),
        stop_at: options.stop_at.clone(),
        duration_nanos: options.duration.map(|duration| duration.as_nanos().try_into().unwrap_or(u64::MAX)),
        max_size: options.max_size,
        obeys_marks: false,
        takes_snapshots: options.snapshot.is_some(),
        only: options.only.clone(),
        cpuid: given_level.or_else(|| options.repeatable.then(|| REPEATABLE_LEVEL.to_owned())),
        is_repeatable: options.repeatable,
        is_emulated: options.vm.vm_inside.is_some(),
        has_user_code: engine != EngineName::None,
        has_kernel_code: false,
        only_syscalls: Vec::new(),
        environment: (!options.command.is_empty()).then(|| environment(options)),
    }
}

/// The command inherits our environment, with the variables of the user that it runs as.
fn environment(options: &Options) -> Vec<(Vec<u8>, u16)> {
    let of_user = options.run_as.iter().flat_map(|user| user.variables.clone());
    let mut digests = BTreeMap::new();
    for (name, value) in std::env::vars_os().chain(of_user) {
        digests.insert(name.as_bytes().to_vec(), digest_of_variable(name.as_bytes(), value.as_bytes()));
    }
    digests.into_iter().collect()
}
