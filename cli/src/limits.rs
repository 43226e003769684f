//! The limits that `ulimit` sets.
#![allow(unsafe_code, reason = "these are calls of libc")]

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
            Self::AddressSpace => libc::RLIMIT_AS,
            Self::Data => libc::RLIMIT_DATA,
            Self::Descriptors => libc::RLIMIT_NOFILE,
        };
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the call writes only to `limit`.
        let is_known = unsafe { libc::getrlimit(resource, &mut limit) } == 0;
        (is_known && limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
    }
}

/// Makes a write past `ulimit -f` fail as one to a full disk does. By default it kills the process.
///
/// Children inherit this, so it is not for a process that starts the user's program.
pub fn fail_at_file_size_limit() {
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}
