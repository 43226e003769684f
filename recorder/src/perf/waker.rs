//! Waiting until some ring wants to be emptied.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;

use perf_event::Counter;

pub struct Waker(OwnedFd);

impl Waker {
    pub fn new() -> io::Result<Self> {
        // SAFETY: nothing else owns the new descriptor.
        unsafe {
            match libc::epoll_create1(libc::EPOLL_CLOEXEC) {
                -1 => Err(io::Error::last_os_error()),
                descriptor => Ok(Self(OwnedFd::from_raw_fd(descriptor))),
            }
        }
    }

    /// Watches an event until it is closed.
    pub fn watch(&self, event: &Counter) -> io::Result<()> {
        // Edges only: the event of a dead thread stays ready forever.
        let mut interest = libc::epoll_event { events: (libc::EPOLLIN | libc::EPOLLET) as u32, u64: 0 };
        // SAFETY: the call only reads `interest`.
        match unsafe {
            libc::epoll_ctl(self.0.as_raw_fd(), libc::EPOLL_CTL_ADD, event.as_raw_fd(), &mut interest)
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    pub fn wait(&self, limit: Duration) {
        let mut ready = [libc::epoll_event { events: 0, u64: 0 }; 256];
        // SAFETY: the list has the length given.
        unsafe {
            libc::epoll_wait(
                self.0.as_raw_fd(),
                ready.as_mut_ptr(),
                ready.len() as i32,
                limit.as_millis() as i32,
            )
        };
    }

    /// Whether the kernel has taken an event from its thread, as it does when the thread dies.
    pub fn is_cut_off(event: &Counter) -> bool {
        let mut request = libc::pollfd { fd: event.as_raw_fd(), events: 0, revents: 0 };
        // SAFETY: the list is this one request.
        unsafe { libc::poll(&mut request, 1, 0) };
        request.revents & libc::POLLHUP != 0
    }
}
