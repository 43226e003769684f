//! Keeps the translator's memory out of a program's `mlockall`.
//!
//! Linux refuses MCL_CURRENT if the whole address space is larger than `ulimit -l`, and our mappings alone are larger
//! than its default. Then the program's own mappings are locked one by one, which has the same effect.

use std::io;

use libc::{MCL_CURRENT, MCL_FUTURE, MCL_ONFAULT, MLOCK_ONFAULT};

use crate::engines::software::shared::recorded_space::RecordedSpace;
use crate::linux::Thread;
use crate::linux::limits::Resource;

/// Completes an `mlockall` that has just returned to a stopped thread. Returns the result that it has natively.
pub fn finish_mlockall(
    thread: Thread,
    space: &mut RecordedSpace,
    flags: i32,
    result: i64,
) -> io::Result<i64> {
    let ours = space.our_mappings.clone();
    if result == 0 {
        space.locks_new_mappings = flags & MCL_FUTURE != 0;
        // Our mappings would use up what the program may still lock.
        let mut injector = space.injector(thread)?;
        for range in ours {
            injector.syscall(libc::SYS_munlock, &[range.start.0, range.end.0 - range.start.0])?;
        }
        return Ok(0);
    }
    if result != -i64::from(libc::ENOMEM) || flags & MCL_CURRENT == 0 {
        return Ok(result);
    }
    let mut own_regions = space.code.mappings().read_all(thread.tid())?;
    own_regions.retain(|region| {
        !region.range.start.is_kernel() && !ours.iter().any(|range| range.contains(&region.range.start))
    });
    let size: u64 = own_regions.iter().map(|region| region.length()).sum();
    if Resource::LockedMemory.limit_of(thread.tid())?.is_some_and(|limit| size > limit) {
        return Ok(result);
    }
    let mut injector = space.injector(thread)?;
    // Nothing else ends an earlier MCL_FUTURE, as this call would have.
    if flags & MCL_FUTURE == 0 && std::mem::take(&mut space.locks_new_mappings) {
        injector.syscall(libc::SYS_munlockall, &[])?;
    }
    let on_fault = if flags & MCL_ONFAULT != 0 { MLOCK_ONFAULT } else { 0 };
    for region in own_regions {
        match injector.syscall(libc::SYS_mlock2, &[region.range.start.0, region.length(), on_fault.into()]) {
            // The mapping is locked, but its pages cannot be read in, as with a guard page. `mlockall` accepts that.
            Err(error) if error.raw_os_error() == Some(libc::ENOMEM) => {}
            locked => drop(locked?),
        }
    }
    if flags & MCL_FUTURE != 0 {
        injector.syscall(libc::SYS_mlockall, &[(flags & !MCL_CURRENT) as u64])?;
        space.locks_new_mappings = true;
    }
    Ok(0)
}
