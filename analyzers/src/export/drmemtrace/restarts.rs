//! Finds the signals after whose handler a syscall began again.
//!
//! A trace says that such a signal interrupted the instruction behind the syscall. DynamoRIO's marker must hold the
//! address at which the thread goes on, which is the syscall's own. That shows only when the handler returns: for a
//! restart, `sigreturn` puts the syscall's number back in RAX, and otherwise -EINTR.

use anyhow::Result;
use ptrec_events::linux::{ERESTARTNOINTR, ERESTARTSYS};
use ptrec_trace::{MarkerKind, Thread, Trace};
use rustc_hash::FxHashSet;

use crate::linux::is_sigreturn;

/// The positions of those signals' markers.
pub fn restarting_signals(trace: &Trace, thread: &Thread) -> Result<FxHashSet<u64>> {
    let mut positions = FxHashSet::default();
    // The position and number of a syscall that may be restarted.
    let mut interrupted = None;
    // The same for each handler that has not returned.
    let mut handlers = Vec::new();
    for chunk in trace.chunks_of(thread.id) {
        for marker in trace.markers(chunk)? {
            match marker.kind {
                MarkerKind::SyscallResult { call, value } if is_sigreturn(call) => {
                    if let Some(Some((position, number))) = handlers.pop()
                        && value == i64::from(number)
                    {
                        positions.insert(position);
                    }
                }
                MarkerKind::SyscallResult { call, value }
                    if [-ERESTARTSYS, -ERESTARTNOINTR].contains(&value) =>
                {
                    interrupted = call.number.map(|number| (marker.position, number));
                }
                MarkerKind::Signal { .. } => {
                    handlers.push(interrupted.take().filter(|&(position, _)| position == marker.position));
                }
                _ => {}
            }
        }
    }
    Ok(positions)
}
