//! Threads come, change programs and go.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use anyhow::Result;
use ptrec_raw::{Abi, Address, Pid, Tid};
use syscalls::x86::Sysno as I386;

use super::{AddressSpace, Followed, GRACE, Supervisor, Target, target};
use crate::engines::{Ending, Origin, Thread};
use crate::linux::{End, Memory, SpaceFiles, Status, Stop, Tracee, procfs};
use crate::panic_point::panic_point;

impl Supervisor<'_> {
    /// Begins to follow the target's threads. After an error nothing has been done to them.
    pub fn adopt(&mut self, target: &Target) -> Result<()> {
        self.ptrace_options = target.ptrace_options;
        let threads: Vec<_> =
            target.threads.iter().map(|&tid| Thread { pid: target.pid, tracee: Tracee(tid) }).collect();
        let Some(&first) = threads.first() else { return Ok(()) };
        let mut space = AddressSpace::default();
        self.window.prepare(first, &space.files(first)?)?;
        if self.window.obeys_marks() {
            self.output.note_marks();
        }
        let space = Rc::new(RefCell::new(space));
        for &thread in &threads {
            self.follow(thread, Rc::clone(&space));
        }
        if target.launched {
            self.contain(first.tid(), |this| this.proceed(first, Some(Origin::Launched)));
            return Ok(());
        }
        for thread in &threads {
            thread.tracee.interrupt().ok();
        }
        // Once one thread has stopped, the window's breakpoints are in place.
        if let Ok(stop) = first.tracee.wait_for_stop() {
            self.on_status(first.tid(), Status::Stopped(stop));
        }
        Ok(())
    }

    fn follow(&mut self, thread: Thread, space: Rc<RefCell<AddressSpace>>) -> &mut Followed {
        let followed = Followed {
            thread,
            space,
            recorded: false,
            is_owed_a_stream: false,
            has_options: false,
            abandoned: None,
            undelivered_signal: None,
            delivery: None,
            stopped_by_job_control: false,
            owed_snapshots: Vec::new(),
            calls: Vec::new(),
        };
        self.threads.entry(thread.tid()).insert_entry(followed).into_mut()
    }

    /// Starts a new thread or process, while its parent is still stopped.
    pub(super) fn on_spawn(&mut self, parent: Thread, tid: Tid) -> Result<()> {
        let tracee = Tracee(tid);
        let Some(stop) =
            self.unclaimed.remove(&tid).map(|(stop, _)| stop).or_else(|| tracee.wait_for_stop().ok())
        else {
            return Ok(());
        };
        let parents = self.followed(parent.tid());
        let (parents_space, parent_is_recorded, abandoned) =
            (Rc::clone(&parents.space), parents.recorded, parents.abandoned.clone());
        let memory = parents_space.borrow().files.as_ref().map(|(files, _)| Rc::clone(&files.memory));
        let birth = Birth::of(parent.tracee, memory.as_deref());
        let is_thread =
            birth.as_ref().map_or_else(|_| parent.pid.0 == thread_group(tid), |birth| birth.is_thread);
        let shares_memory = birth.as_ref().map_or(is_thread, |birth| birth.shares_memory);

        let child = Thread { pid: if is_thread { parent.pid } else { Pid(tid.0) }, tracee };
        let followed =
            self.follow(child, if shares_memory { Rc::clone(&parents_space) } else { Rc::default() });
        followed.abandoned = abandoned;
        followed.is_owed_a_stream = parent_is_recorded;
        self.contain(tid, |this| {
            panic_point("spawn");
            if !shares_memory {
                let opened = match birth.as_ref().ok().and_then(|birth| birth.syscall_instruction) {
                    Some(instruction) => SpaceFiles::open_child(tracee, instruction),
                    None => SpaceFiles::open(tracee),
                };
                let mut space = this.followed(tid).space.borrow_mut();
                let memory = opened.as_ref().ok().map(|files| Rc::clone(&files.memory));
                space.breakpoints = parents_space.borrow().breakpoints.for_copy(memory);
                space.files = Some((opened.map_err(target::unreadable_memory)?, tid));
            }
            // A parent that was killed just now has no more use for the memory that it might have shared.
            if let Err(error) = birth
                && !parent.tracee.is_dying()
            {
                return Err(anyhow::Error::new(error).context("it is not known whose memory it has"));
            }
            if matches!(stop, Stop::JobControl) {
                // Stop again once the engine has it.
                tracee.interrupt()?;
            }
            this.proceed(
                child,
                (parent_is_recorded && !shares_memory).then_some(Origin::Forked(parent.tid())),
            )
        });
        Ok(())
    }

    /// Starts new processes whose parents were killed before they could report them.
    pub(super) fn adopt_orphans(&mut self) {
        let orphans: Vec<_> = self.unclaimed.extract_if(|_, (_, since)| since.elapsed() > GRACE).collect();
        for (tid, (stop, _)) in orphans {
            self.follow(Thread { pid: Pid(tid.0), tracee: Tracee(tid) }, Rc::default());
            self.on_status(tid, Status::Stopped(stop));
        }
    }

    /// A thread that is not the leader takes the leader's id when it execs.
    pub(super) fn on_exec(&mut self, tid: Tid, former: Tid) -> Result<()> {
        let thread = Thread { pid: Pid(tid.0), tracee: Tracee(tid) };
        if former != tid {
            self.end_stream(tid, Ending::Vanished(None));
        }
        let Some(mut followed) = self.threads.remove(&former) else { return Ok(thread.tracee.detach(0)?) };
        let old_space = std::mem::take(&mut followed.space);
        old_space.borrow_mut().recorded.remove(&former);
        self.hand_over_files(&old_space, former);
        followed.thread = thread;
        followed.calls.clear();
        let (recorded, space) = (followed.recorded, Rc::clone(&followed.space));
        space.borrow_mut().recorded.extend(recorded.then_some(tid));
        self.threads.insert(tid, followed);

        let path = target::finish_exec(thread.tracee);
        let files = space.borrow_mut().files(thread);
        if recorded {
            self.engine.exec(thread, former, path.as_deref().unwrap_or_default(), files.as_ref().ok())?;
        }
        path?;
        files?;
        self.proceed(thread, None)
    }

    pub(super) fn on_exit(&mut self, tid: Tid, end: End) -> Result<()> {
        self.unclaimed.remove(&tid);
        if let Some(&Followed { thread, recorded: true, .. }) = self.threads.get(&tid) {
            let seen = self.catching_panics(|this| {
                this.engine.stopped(thread, &Stop::Exiting(end))?;
                this.mark_fatal_signal(thread, end);
                Ok(())
            });
            let ending = if seen.is_ok() { Ending::Exit } else { self.vanishing(tid, end) };
            self.end_stream(tid, ending);
        }
        self.forget(tid);
        // The supervisor may end before the thread has, and that must not kill the rest of its process.
        Tracee(tid).set_options(Tracee::FOLLOW)?;
        Ok(Tracee(tid).resume()?)
    }

    pub(super) fn on_death(&mut self, tid: Tid, end: End) {
        self.unclaimed.remove(&tid);
        let ending = self.vanishing(tid, end);
        self.end_stream(tid, ending);
        self.forget(tid);
        self.marked_fatal.remove(&Pid(tid.0));
        self.root.on_death(tid, end);
    }
}

/// How a child was made.
struct Birth {
    is_thread: bool,
    shares_memory: bool,
    /// The instruction that made it, unless that was `int 0x80`.
    syscall_instruction: Option<Address>,
}

impl Birth {
    /// Reads it from the parent, which is stopped in the syscall.
    fn of(parent: Tracee, memory: Option<&Memory>) -> io::Result<Self> {
        const SYSCALL_LENGTH: u64 = 2;
        let registers = parent.registers()?;
        let number = registers.orig_rax.cast_signed();
        // Of the syscalls that make children, only clone3 has the same number in both tables.
        let abi = match number {
            libc::SYS_clone | libc::SYS_fork | libc::SYS_vfork => Abi::X86_64,
            libc::SYS_clone3 => parent.syscall_abi()?,
            _ => Abi::I386,
        };
        let first_argument = if abi == Abi::X86_64 { registers.rdi } else { u64::from(registers.rbx as u32) };
        let flags = if number == libc::SYS_clone3 {
            let arguments = Address(first_argument);
            u64::from_le_bytes(match memory {
                Some(memory) => memory.read_stopped(parent, arguments)?,
                None => parent.peek(arguments)?,
            })
        } else if [libc::SYS_clone, I386::clone as i64].contains(&number) {
            first_argument
        } else if [libc::SYS_vfork, I386::vfork as i64].contains(&number) {
            libc::CLONE_VM as u64
        } else {
            0
        };
        Ok(Self {
            is_thread: flags & libc::CLONE_THREAD as u64 != 0,
            shares_memory: flags & libc::CLONE_VM as u64 != 0,
            syscall_instruction: (abi == Abi::X86_64)
                .then(|| Address(registers.rip.wrapping_sub(SYSCALL_LENGTH))),
        })
    }
}

fn thread_group(tid: Tid) -> i32 {
    procfs::Status::of(tid).map_or(tid.0, |status| status.number("Tgid"))
}
