//! Whose the command is, when that is not ptrec's own user.

use std::str::FromStr;
use std::{fmt, io};

use super::{checked, procfs};

/// Written as `UID,GID,GROUP...`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    uid: u32,
    gid: u32,
    groups: Vec<u32>,
}

impl User {
    pub fn current() -> io::Result<Self> {
        let ours = procfs::Status::ours()?;
        let groups = ours.words("Groups").filter_map(|group| group.parse().ok()).collect();
        Ok(Self { uid: ours.effective("Uid"), gid: ours.effective("Gid"), groups })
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
            Ok(&[uid, gid, ref groups @ ..]) => Ok(Self { uid, gid, groups: groups.to_vec() }),
            _ => Err("expected numbers, as UID,GID,GROUP..."),
        }
    }
}
