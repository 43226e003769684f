//! The names of unfinished output. A trace or an export is written under such a name, and renamed when it is whole.

use std::ffi::OsStr;

/// How the name of unfinished output begins. The dot hides it.
pub const PARTIAL_PREFIX: &str = ".ptrec-";
/// How the name of unfinished output ends.
pub const PARTIAL_SUFFIX: &str = ".partial";

/// Whether this is the name of output that is being written, or whose writer was killed.
pub fn is_partial(name: &OsStr) -> bool {
    name.to_str().is_some_and(|name| name.starts_with(PARTIAL_PREFIX) && name.ends_with(PARTIAL_SUFFIX))
}
