//! Waiting until some ring has reached its watermark.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use perf_event::Counter;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// The longest time between two rounds of draining. Rings that fill wake the drainer sooner, but one record of a new
/// mapping does not. So this bounds how long new code waits to be copied, at the cost of rounds that find nothing.
const ROUND_INTERVAL: Duration = Duration::from_millis(10);

/// How many wake-ups one wait takes in. Any more only end the next wait early.
const MOST_WAKE_UPS: usize = 256;

/// A set of events to wait for. It does not say which is ready, because a round empties all rings.
pub struct Poller(OwnedFd);

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(CreateFlags::CLOEXEC)?))
    }

    /// Watches an event until it is closed.
    pub fn watch(&self, event: &Counter) -> io::Result<()> {
        // Only edges count, because the event of a dead thread stays ready forever.
        Ok(epoll::add(&self.0, descriptor(event), EventData::new_u64(0), EventFlags::IN | EventFlags::ET)?)
    }

    /// Waits until a ring is ready, or for [`ROUND_INTERVAL`].
    pub fn wait_for_round(&self) {
        let limit = Timespec { tv_sec: 0, tv_nsec: ROUND_INTERVAL.subsec_nanos().into() };
        let mut ready = [MaybeUninit::uninit(); MOST_WAKE_UPS];
        // A failure only makes the next round come early.
        epoll::wait(&self.0, &mut ready, Some(&limit)).ok();
    }
}

/// Whether the kernel has taken an event from its thread (`POLLHUP`), as it does when the thread dies.
pub fn is_hung_up(event: &Counter) -> bool {
    let mut request = [PollFd::from_borrowed_fd(descriptor(event), PollFlags::empty())];
    poll(&mut request, Some(&Timespec::default())).is_ok() && request[0].revents().contains(PollFlags::HUP)
}

fn descriptor(event: &Counter) -> BorrowedFd<'_> {
    // SAFETY: the event owns the descriptor, and outlives this borrow.
    unsafe { BorrowedFd::borrow_raw(event.as_raw_fd()) }
}
