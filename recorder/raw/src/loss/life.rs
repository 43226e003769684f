//! What the rules need to know of one thread.

use super::Evidence;
use crate::{Abi, Event, EventKind, Pid, Tid};

/// The x32 ABI has the 64-bit numbers with this bit set.
const X32_BIT: u32 = 1 << 30;
const CLONE_THREAD: u64 = 1 << 16;
const SIGSYS: u8 = 31;
/// The length of a PSB+ that is written while tracing is off: only PSB and PSBEND.
const IDLE_PSB_LENGTH: u64 = 18;

/// The syscalls that begin and end threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Purpose {
    Exit,
    ExitGroup,
    Fork,
    Clone,
    Clone3,
    Other,
}

impl Purpose {
    fn of(abi: Abi, number: u32) -> Self {
        // The table of names in `ptrec-events` depends on this crate, so these few numbers stand here.
        match (abi, number & !X32_BIT) {
            (Abi::X86_64, 60) | (Abi::I386, 1) => Self::Exit,
            (Abi::X86_64, 231) | (Abi::I386, 252) => Self::ExitGroup,
            // `fork` and `vfork`.
            (Abi::X86_64, 57 | 58) | (Abi::I386, 2 | 190) => Self::Fork,
            (Abi::X86_64, 56) | (Abi::I386, 120) => Self::Clone,
            (_, 435) => Self::Clone3,
            _ => Self::Other,
        }
    }
}

/// The last thing that a thread is known to have done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Last {
    Running,
    /// It entered a syscall. `makes_thread` says whether a new child would join its process.
    Syscall {
        purpose: Purpose,
        number: u32,
        makes_thread: Option<bool>,
        time: u64,
    },
    /// A syscall with this number has just returned the last child in [`Life::spawns`].
    Spawned {
        number: u32,
    },
    /// It did what the recording does not show: in a gap, in code that was left out, or in an unknown syscall.
    Unseen,
}

/// A successful fork, vfork, clone or clone3.
#[derive(Clone, Copy, Debug)]
pub(super) struct Spawn {
    /// The child's process, if the call's arguments show it.
    pub pid: Option<Pid>,
    pub tid: Tid,
    pub called: u64,
    pub returned: u64,
}

/// A successful exec, which ended all other threads of its process.
#[derive(Clone, Copy, Debug)]
pub(super) struct Exec {
    pub called: u64,
    pub done: u64,
}

/// How a thread's part of the recording ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    Exit,
    ExitGroup {
        called: u64,
    },
    FatalSignal,
    /// The thread ran on, or its last steps are marked as missing. It may have ended its process unseen.
    Unseen,
    /// It died, and did nothing that would cause that.
    Died,
}

/// A summary of one thread for the rules: when it began, which children and execs it made, and how it ended.
/// Call its methods for what happened to the thread, in order.
///
/// Times may be in any unit, if it is the same for all threads. Without [`Evidence::Order`] they are all taken as 0.
/// The rules compare them only with `<=`, so they then accept any order.
#[derive(Clone, Debug)]
pub struct Life {
    pub(super) pid: Pid,
    pub(super) tid: Tid,
    pub(super) began: u64,
    /// The latest time that it has reached.
    pub(super) ended: u64,
    pub(super) spawns: Vec<Spawn>,
    pub(super) execs: Vec<Exec>,
    pub(super) has_snapshot: bool,
    /// When it was seen again after the latest stretch that the recording does not show.
    pub(super) reappeared: Option<u64>,
    is_ordered: bool,
    last: Last,
    took_fatal_signal: bool,
    /// `None` until it ends.
    exited: Option<bool>,
    /// How far the thread had come at the latest call of [`Self::reach`].
    progress: u64,
}

impl Life {
    /// A thread that begins at the first time that it reaches.
    pub fn new(evidence: Evidence, pid: Pid, tid: Tid) -> Self {
        Self {
            pid,
            tid,
            began: 0,
            ended: 0,
            spawns: Vec::new(),
            execs: Vec::new(),
            has_snapshot: false,
            reappeared: None,
            is_ordered: evidence == Evidence::Order,
            last: Last::Running,
            took_fatal_signal: false,
            exited: None,
            progress: 0,
        }
    }

    /// Call this before each event, with its time and any measure that grows when instructions run.
    pub fn reach(&mut self, time: u64, progress: u64) {
        if !self.is_ordered {
            return;
        }
        if self.began == 0 {
            self.began = time;
        }
        self.ended = self.ended.max(time);
        if progress > self.progress {
            if self.last == Last::Unseen {
                self.reappeared = Some(self.ended);
            }
            (self.progress, self.last) = (progress, Last::Running);
        }
    }

    /// The thread entered a syscall.
    pub fn syscall(&mut self, abi: Abi, number: Option<u32>, arguments: Option<[u64; 6]>) {
        let Some(number) = number else { return self.unseen() };
        let purpose = Purpose::of(abi, number);
        let makes_thread = match purpose {
            Purpose::Clone => arguments.map(|[flags, ..]| flags & CLONE_THREAD != 0),
            // Its flags are in memory.
            Purpose::Clone3 => None,
            _ => Some(false),
        };
        self.last = Last::Syscall { purpose, number, makes_thread, time: self.ended };
    }

    /// The latest syscall returned.
    pub fn result(&mut self, value: i64) {
        let Last::Syscall { purpose, number, makes_thread, time } = self.last else { return };
        self.last = Last::Running;
        if matches!(purpose, Purpose::Fork | Purpose::Clone | Purpose::Clone3)
            && let Ok(id @ 1..) = i32::try_from(value)
        {
            let pid = makes_thread.map(|is_thread| if is_thread { self.pid } else { Pid(id) });
            self.spawns.push(Spawn { pid, tid: Tid(id), called: time, returned: self.ended });
            self.last = Last::Spawned { number };
        }
    }

    /// The thread took a signal that ended its process.
    pub fn fatal_signal(&mut self, signal: u8) {
        self.took_fatal_signal = true;
        self.signal(signal);
    }

    /// The thread took a signal.
    pub fn signal(&mut self, signal: u8) {
        // A syscall that seccomp traps does nothing, and leaves its own number where its result would be.
        // That looked like the id of a child.
        if let (SIGSYS, Last::Spawned { number }) = (signal, self.last) {
            self.spawns.pop_if(|spawn| spawn.tid.0.cast_unsigned() == number);
        }
    }

    /// The thread became another program.
    pub fn exec(&mut self) {
        let called = if let Last::Syscall { time, .. } = self.last { time } else { self.began };
        self.execs.push(Exec { called, done: self.ended });
    }

    /// A gap, or instructions that were left out on request.
    pub fn unseen(&mut self) {
        self.last = Last::Unseen;
        self.reappeared = Some(self.ended);
    }

    /// A snapshot ends here.
    pub fn snapshot(&mut self) {
        self.has_snapshot = true;
    }

    /// The thread's part of the recording ends. Unless it `exited`, it ran on.
    pub fn end(&mut self, exited: bool) {
        self.exited = Some(exited);
        // A child that began just as the window closed was never inside it.
        if !exited && matches!(self.last, Last::Spawned { .. }) {
            self.spawns.pop();
        }
    }

    /// Takes in the next event of the thread's stream.
    pub fn add_event(&mut self, event: &Event) {
        let offset = event.anchor.map_or(0, |anchor| anchor.0);
        self.reach(event.time.0, offset);
        match &event.kind {
            // The PSB+ that follows makes the offset grow although no instruction ran.
            EventKind::Generation { .. } => self.progress = offset.saturating_add(IDLE_PSB_LENGTH),
            EventKind::Syscall { abi, number, arguments, .. } => {
                self.syscall(*abi, Some(*number), Some(*arguments))
            }
            EventKind::SyscallResult(value) => self.result(*value),
            EventKind::Signal { number, .. } => self.signal(*number),
            EventKind::FatalSignal(signal) => self.fatal_signal(signal.number),
            EventKind::Exec { .. } => self.exec(),
            EventKind::Gap { .. } | EventKind::Filtered | EventKind::EventsLost => self.unseen(),
            EventKind::Snapshot(_) => self.snapshot(),
            EventKind::Exit => self.end(true),
            EventKind::Detach => self.end(false),
            _ => {}
        }
    }

    /// Whether it has been told how it ends.
    pub fn has_ended(&self) -> bool {
        self.exited.is_some()
    }

    /// Whether only other threads, or the command's status, can explain its end.
    pub fn end_needs_explaining(&self) -> bool {
        self.how_it_ends() == End::Died
    }

    pub(super) fn how_it_ends(&self) -> End {
        match self.last {
            _ if self.took_fatal_signal => End::FatalSignal,
            _ if self.exited != Some(true) => End::Unseen,
            Last::Unseen => End::Unseen,
            Last::Syscall { purpose: Purpose::Exit, .. } => End::Exit,
            Last::Syscall { purpose: Purpose::ExitGroup, time, .. } => End::ExitGroup { called: time },
            _ => End::Died,
        }
    }
}
