//! Whether a thread's path is being traced, and what it means when it resumes.
//!
//! | Input | Leads to |
//! |---|---|
//! | the thread's start | `Off`, or `Skipped` if it may have run before its first turn |
//! | `Enable` | `On`, with the marker that [`Tracing::explain`] chooses |
//! | `Async` without a target | `Off`, expecting the interrupted address |
//! | `Syscall` or `FarBranch` without a target, and `Disable` | `Off`, expecting nothing |
//! | a signal, exec or syscall event, while `Off` | `Off`, expecting nothing |
//! | `Machine` | `Crossing` |
//! | a gap, other than an uncounted loop | `Lost` |
//! | a `Filtered` event | `Skipped` |
//!
//! A trace must never jump without saying why. `Lost`, `Skipped` and `Crossing` are entered with a marker that says so.
//! `Off` is entered without one, since it usually is just a visit to an untraced kernel. So only a path that resumes
//! from `Off`, at another address than the expected one, can need a marker.

use ptrec_raw::Address;

use crate::source::Capabilities;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tracing {
    On,
    /// The thread is in code that is not traced. If it is `expected` back at some address, any other needs a reason.
    Off {
        expected: Option<Address>,
    },
    /// A VM entry or exit is under way, and the path goes on in another machine.
    Crossing,
    /// Instructions are missing. Syscall events from that time are kept, since they are all that is known of it.
    Lost,
    /// Instructions are left out on request, and so are the syscall events from that time.
    Skipped,
}

/// What is known where the path resumes.
#[derive(Clone, Copy)]
pub struct Resumption {
    pub address: Address,
    /// Whether the last instruction before it began a transaction.
    pub follows_xbegin: bool,
    /// Whether it is known where the thread left user code.
    pub has_left_user_code: bool,
    /// Whether the instructions at this point belong in the trace.
    pub is_kept: bool,
}

/// The marker that accounts for the address at which a path resumes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Explanation {
    TransactionAborted,
    Filtered,
}

impl Tracing {
    /// The marker that is needed when the path resumes from this state, if any is.
    pub fn explain(self, resumption: Resumption, capabilities: &Capabilities) -> Option<Explanation> {
        let Self::Off { expected: Some(expected) } = self else { return None };
        if resumption.address == expected {
            return None;
        }
        // Without MODE.TSX packets, an abort shows only as a jump from after the `xbegin` to its fallback.
        if resumption.follows_xbegin && !capabilities.has_tsx_packets {
            return Some(Explanation::TransactionAborted);
        }
        // It may be a signal that has no event. The return to user code looks into that, and writes the marker.
        if !resumption.address.is_kernel() && resumption.has_left_user_code && !capabilities.records_signals {
            return None;
        }
        // What is left is that the thread ran on outside an address filter. A source that anchors all its events would
        // have said so with one.
        (!capabilities.anchors_all_events && resumption.is_kept).then_some(Explanation::Filtered)
    }
}
