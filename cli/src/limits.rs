//! The limits that `ulimit` sets.

use rustix::process::{Resource, getrlimit};

#[derive(Clone, Copy)]
pub(crate) enum Limit {
    AddressSpace,
    Data,
    Descriptors,
}

impl Limit {
    /// The soft limit, if there is one. This does not allocate.
    pub fn value(self) -> Option<u64> {
        let resource = match self {
            Self::AddressSpace => Resource::As,
            Self::Data => Resource::Data,
            Self::Descriptors => Resource::Nofile,
        };
        getrlimit(resource).current
    }
}

/// Makes a write past `ulimit -f` fail as one to a full disk does. By default it kills the process.
///
/// Children inherit this, so it is not for a process that starts the user's program.
#[allow(unsafe_code, reason = "only libc can set a signal's action")]
pub fn fail_at_file_size_limit() {
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}
