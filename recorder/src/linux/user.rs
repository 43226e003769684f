//! Whose the command is, when that is not ptrec's own user.

use std::ffi::{CStr, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::str::FromStr;
use std::{fmt, io};

use super::{checked, procfs};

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
        let ours = procfs::Status::ours()?;
        let groups = ours.words("Groups").filter_map(|group| group.parse().ok()).collect();
        Ok(Self { uid: ours.effective("Uid"), gid: ours.effective("Gid"), groups, variables: Vec::new() })
    }

    /// The user who made us root with sudo.
    pub fn behind_sudo() -> Option<Self> {
        const MOST_GROUPS: i32 = 1 << 16;
        let (uid, gid) =
            ptrec_raw::sudo_user().filter(|_| Self::current().is_ok_and(|ours| ours.uid == 0))?;
        let mut user = Self { uid, gid, groups: vec![gid], variables: Vec::new() };
        let (mut entry, mut strings) = (std::mem::MaybeUninit::zeroed(), vec![0; 1 << 16]);
        let (mut found, mut groups, mut count) =
            (std::ptr::null_mut(), vec![0; MOST_GROUPS as usize], MOST_GROUPS);
        // SAFETY: each buffer has the length given. An entry that is found holds C strings inside `strings`.
        unsafe {
            libc::getpwuid_r(uid, entry.as_mut_ptr(), strings.as_mut_ptr(), strings.len(), &mut found);
            let Some(entry) = found.as_ref() else { return Some(user) };
            if libc::getgrouplist(entry.pw_name, gid, groups.as_mut_ptr(), &mut count) > 0 {
                user.groups = groups[..count as usize].to_vec();
            }
            for (name, value) in [("HOME", entry.pw_dir), ("USER", entry.pw_name), ("LOGNAME", entry.pw_name)]
            {
                user.variables
                    .push((name.into(), OsStr::from_bytes(CStr::from_ptr(value).to_bytes()).into()));
            }
        }
        Some(user)
    }

    /// Gives up this process's own identity for good.
    pub fn assume(&self) -> io::Result<()> {
        // SAFETY: the list has the length given, and the other calls touch no memory.
        unsafe {
            checked(libc::setgroups(self.groups.len(), self.groups.as_ptr()))?;
            checked(libc::setgid(self.gid))?;
            checked(libc::setuid(self.uid)).map(drop)
        }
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
