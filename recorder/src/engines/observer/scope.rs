//! Whom to observe, and opening an event for all of them.
//!
//! An event that children inherit can have a ring only if it is bound to one CPU. So observing a process takes one
//! event for each of its threads on each CPU, and all events of a CPU write into one ring.

use std::io;

use perf_event::events::Event;
use perf_event::{Builder, Counter};
use ptrec_raw::{Pid, Tid};

use crate::linux::procfs;
use crate::perf::events::set_output;
use crate::perf::{EventTarget, ParanoidLevel, Unavailable};

/// Whom to observe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Machine,
    /// A process, and those that it goes on to start.
    Running(Pid),
    /// The same, from the process's next exec on.
    Launched(Pid),
}

/// Opens an event for all that a scope covers.
pub struct ScopeEvents {
    scope: Scope,
    threads: Vec<Tid>,
}

impl ScopeEvents {
    pub fn new(scope: Scope) -> io::Result<Self> {
        let threads = match scope {
            Scope::Machine => Vec::new(),
            Scope::Running(pid) | Scope::Launched(pid) => procfs::threads(pid)?,
        };
        Ok(Self { scope, threads })
    }

    /// Opens the events of one CPU, with their records going to the ring of `ring_owner`.
    pub fn open(
        &self,
        cpu: u32,
        ring_owner: &Counter,
        event: impl Event + Copy,
        set_up: impl Fn(&mut Builder),
    ) -> Result<Vec<Counter>, Unavailable> {
        let (targets, level) = if self.scope == Scope::Machine {
            (vec![EventTarget::Cpu(cpu)], ParanoidLevel::WholeCpu)
        } else {
            let targets = self.threads.iter().map(|&tid| EventTarget::Inherited { tid, cpu });
            (targets.collect(), ParanoidLevel::Kernel)
        };
        let mut opened = Vec::new();
        for target in targets {
            let mut builder = target.builder(event);
            set_up(&mut builder);
            if matches!(self.scope, Scope::Launched(_)) {
                builder.enabled(false).enable_on_exec(true);
            }
            match builder.build().and_then(|counter| set_output(&counter, ring_owner).map(|()| counter)) {
                Ok(counter) => opened.push(counter),
                // The thread has ended since it was listed.
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                Err(error) => return Err(Unavailable::from_open(&error, level)),
            }
        }
        Ok(opened)
    }
}
