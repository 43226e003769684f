//! Whose the command is, when that is not ptrec's own user.

use std::ffi::{CStr, CString, OsStr, OsString};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::str::FromStr;
use std::{fmt, io};

use rustix::process::{Gid, Uid, getegid, geteuid, getgroups};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};

/// Written as `UID,GID,GROUP...`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    uid: u32,
    gid: u32,
    groups: Vec<u32>,
    /// The variables that sudo replaced with root's.
    pub variables: Vec<(OsString, OsString)>,
}

impl User {
    pub fn current() -> io::Result<Self> {
        let groups = getgroups()?.into_iter().map(Gid::as_raw).collect();
        Ok(Self { uid: geteuid().as_raw(), gid: getegid().as_raw(), groups, variables: Vec::new() })
    }

    /// The user who made us root with sudo.
    pub fn behind_sudo() -> Option<Self> {
        let (uid, gid) = ptrec_files::sudo_user().filter(|_| geteuid().is_root())?;
        // A user that the password database does not know still has the ids that sudo has passed on.
        let Some(account) = Account::of(uid) else {
            return Some(Self { uid, gid, groups: vec![gid], variables: Vec::new() });
        };
        let groups = account.groups(gid).unwrap_or_else(|| vec![gid]);
        let variables = [("HOME", &account.home), ("USER", &account.name), ("LOGNAME", &account.name)]
            .map(|(name, value)| (name.into(), OsStr::from_bytes(value.to_bytes()).into()));
        Some(Self { uid, gid, groups, variables: variables.into() })
    }

    /// Gives up the calling thread's own identity for good. It is for a process that has only that thread.
    pub(super) fn assume(&self) -> io::Result<()> {
        // The kernel checks the ids. The user's comes last, since it takes away the right to change the others.
        let groups: Vec<_> = self.groups.iter().copied().map(Gid::from_raw_unchecked).collect();
        set_thread_groups(&groups)?;
        set_thread_gid(Gid::from_raw_unchecked(self.gid))?;
        Ok(set_thread_uid(Uid::from_raw_unchecked(self.uid))?)
    }
}

/// An entry of the password database.
struct Account {
    name: CString,
    home: CString,
}

impl Account {
    fn of(uid: u32) -> Option<Self> {
        /// Far more than the strings of any entry need.
        const STRING_BYTES: usize = 1 << 16;
        let mut entry = MaybeUninit::zeroed();
        let mut strings = vec![0; STRING_BYTES];
        let mut found = std::ptr::null_mut();
        // SAFETY: the buffer has the length given. An entry that is found holds C strings inside it.
        unsafe {
            libc::getpwuid_r(uid, entry.as_mut_ptr(), strings.as_mut_ptr(), strings.len(), &mut found);
            let entry = found.as_ref()?;
            Some(Self {
                name: CStr::from_ptr(entry.pw_name).into(),
                home: CStr::from_ptr(entry.pw_dir).into(),
            })
        }
    }

    /// All groups that a login would give the user, with this one among them.
    fn groups(&self, primary: u32) -> Option<Vec<u32>> {
        const NGROUPS_MAX: i32 = 1 << 16;
        let mut groups = vec![0; NGROUPS_MAX as usize];
        let mut count = NGROUPS_MAX;
        // SAFETY: the name is a C string, and the list has room for `count` groups.
        let result =
            unsafe { libc::getgrouplist(self.name.as_ptr(), primary, groups.as_mut_ptr(), &mut count) };
        (result > 0).then(|| groups[..count as usize].to_vec())
    }
}

impl fmt::Display for User {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{},{}", self.uid, self.gid)?;
        self.groups.iter().try_for_each(|group| write!(f, ",{group}"))
    }
}

impl FromStr for User {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split(',').map(str::parse).collect::<Result<Vec<u32>, _>>().as_deref() {
            Ok(&[uid, gid, ref groups @ ..]) => {
                Ok(Self { uid, gid, groups: groups.to_vec(), variables: Vec::new() })
            }
            _ => Err("expected numbers, as UID,GID,GROUP..."),
        }
    }
}
