//! The options and surroundings that decide whether two runs can be compared.

/// What ptrec was asked to record. It is an optional part of both formats.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RecordedSettings {
    /// `-p`.
    pub is_attached: bool,
    /// `-a` or `--cpu`.
    pub is_whole_machine: bool,
    /// `--start-at`.
    pub start_at: Option<String>,
    /// `--stop-at`.
    pub stop_at: Option<String>,
    /// `--duration`, whether or not it was reached.
    pub duration_nanos: Option<u64>,
    /// `--max-size`, whether or not it was reached.
    pub max_size: Option<u64>,
    /// Whether the program's own marks chose what was recorded.
    pub obeys_marks: bool,
    /// `--snapshot`.
    pub takes_snapshots: bool,
    /// `--only`.
    pub only: Option<String>,
    /// The level of features that `cpuid` showed the program, if they were limited.
    pub cpuid: Option<String>,
    /// `--repeatable`.
    pub is_repeatable: bool,
    /// Whether the program ran in the vm engine's guest.
    pub is_emulated: bool,
    /// Whether the program's instructions were recorded.
    pub has_user_code: bool,
    /// Whether the kernel's instructions were recorded.
    pub has_kernel_code: bool,
    /// `--syscall`.
    pub only_syscalls: Vec<u32>,
    /// The command's environment, sorted: each variable's name and its [`digest_of_variable`].
    /// `None` if ptrec started no command.
    pub environment: Option<Vec<(Vec<u8>, u16)>>,
}

/// Stands for the value of an environment variable: the first 16 bits of the BLAKE3 hash of `NAME=VALUE`.
///
/// Values may be secrets, and traces and baselines get shared. So few bits nearly always show that a value has changed,
/// and yet countless other values give the same ones.
pub fn digest_of_variable(name: &[u8], value: &[u8]) -> u16 {
    let hash = blake3::hash(&[name, b"=", value].concat());
    u16::from_be_bytes([hash.as_bytes()[0], hash.as_bytes()[1]])
}
