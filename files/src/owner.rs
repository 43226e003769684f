//! Who owns what we write.

use std::fs::File;
use std::os::unix::fs::{MetadataExt, fchown};

/// The user and group from which sudo was run, unless that was root.
pub fn sudo_user() -> Option<(u32, u32)> {
    let number = |name| std::env::var(name).ok()?.parse().ok();
    Some((number("SUDO_UID").filter(|&user| user != 0)?, number("SUDO_GID")?))
}

/// Under sudo, gives a file or folder that we have just made to the user who ran sudo.
pub fn hand_over(new: &File) {
    if let Some((user, group)) = sudo_user()
        && new.metadata().is_ok_and(|about| about.uid() == 0)
    {
        // Some file systems have no owners.
        fchown(new, Some(user), Some(group)).ok();
    }
}
