//! The queue of a thread's events that have no position in its packets.

use std::collections::VecDeque;

use ptrec_raw::{Address, Event, EventKind, Ticks};

/// Mostly syscalls and their results, in order. They wait here for their instructions.
#[derive(Default)]
pub struct UnanchoredEvents(pub VecDeque<Event>);

impl UnanchoredEvents {
    /// The next event, if it is too early to belong to a syscall that begins `now` and returns to `next`.
    pub fn pop_stale(&mut self, now: Ticks, next: Option<Address>) -> Option<Event> {
        let first = self.0.front()?;
        let is_stale = match first.kind {
            // The packets' time may be an estimate from cycle counts, so the syscall's own event may seem a little
            // early. Its result would not, so that is what is compared.
            _ if is_syscall_before(first, next) => self.0.get(1).is_some_and(|second| second.time < now),
            EventKind::Syscall { .. } | EventKind::EventsLost => first.time < now,
            EventKind::Exit | EventKind::Detach => false,
            _ => true,
        };
        self.pop_if(|_| is_stale)
    }

    /// The event of the syscall that returns to `next`, if it is the first in the queue.
    pub fn pop_syscall(&mut self, next: Option<Address>) -> Option<Event> {
        self.pop_if(|event| is_syscall_before(event, next))
    }

    pub fn pop_if(&mut self, wanted: impl Fn(&Event) -> bool) -> Option<Event> {
        if self.0.front().is_some_and(wanted) { self.0.pop_front() } else { None }
    }
}

/// Whether this is a syscall whose instruction ends at `address`. Any does if the address is unknown.
fn is_syscall_before(event: &Event, address: Option<Address>) -> bool {
    matches!(event.kind, EventKind::Syscall { next, .. } if address.is_none_or(|address| address == next))
}
