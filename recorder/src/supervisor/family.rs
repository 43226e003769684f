//! Threads come, change programs and go.

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::Result;
use ptrec_raw::{Address, Pid, Tid};

use super::{AddressSpace, Followed, GRACE, Supervisor, Target, target};
use crate::engine::{Ending, Origin, Thread};
use crate::linux::{End, Memory, Status, Stop, Tracee, procfs};

impl Supervisor<'_> {
    /// Begins to follow the target's threads.
    pub fn adopt(&mut self, target: &Target) {
        self.ptrace_options = target.ptrace_options;
        let space = Rc::default();
        let threads: Vec<_> =
            target.threads.iter().map(|&tid| Thread { pid: target.pid, tracee: Tracee(tid) }).collect();
        for &thread in &threads {
            self.follow(thread, Rc::clone(&space));
        }
        let Some(&first) = threads.first() else { return };
        self.window.prepare(first);
        if target.launched {
            let begun = self.proceed(first, Some(Origin::Launched));
            return self.contain(first.tid(), begun);
        }
        for thread in &threads {
            thread.tracee.interrupt().ok();
        }
        // Once one thread has stopped, the window's breakpoints are in place.
        if let Ok(stop) = first.tracee.wait_for_stop() {
            self.on_status(first.tid(), Status::Stopped(stop));
        }
    }

    fn follow(&mut self, thread: Thread, space: Rc<RefCell<AddressSpace>>) -> &mut Followed {
        let followed = Followed {
            thread,
            space,
            recorded: false,
            has_options: false,
            abandoned: None,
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
        let is_thread = procfs::path(Tid(parent.pid.0), &format!("task/{tid}")).exists();
        let shares_memory = is_thread || shares_memory(parent).unwrap_or(false);
        let Followed { space, recorded, abandoned, .. } = self.followed(parent.tid());
        let origin = (*recorded && !shares_memory).then_some(Origin::Forked(parent.tid()));
        let space = if shares_memory {
            Rc::clone(space)
        } else {
            let breakpoints = space.borrow().breakpoints.for_copy(tid);
            Rc::new(RefCell::new(AddressSpace { breakpoints, ..AddressSpace::default() }))
        };
        let (abandoned, child) =
            (abandoned.clone(), Thread { pid: if is_thread { parent.pid } else { Pid(tid.0) }, tracee });
        self.follow(child, space).abandoned = abandoned;
        if matches!(stop, Stop::JobControl) {
            // Stop again once the engine has it.
            tracee.interrupt().ok();
        }
        let begun = self.proceed(child, origin);
        self.contain(tid, begun);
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
            self.end_stream(tid, Ending::Vanished);
        }
        let Some(mut followed) = self.threads.remove(&former) else { return Ok(thread.tracee.detach(0)?) };
        std::mem::take(&mut followed.space).borrow_mut().recorded.remove(&former);
        followed.thread = thread;
        followed.calls.clear();
        let recorded = followed.recorded;
        followed.space.borrow_mut().recorded.extend(recorded.then_some(tid));
        self.threads.insert(tid, followed);
        let finished = target::finish_exec(thread.tracee);
        if recorded {
            self.engine.exec(thread, former, finished.as_deref().unwrap_or_default())?;
        }
        finished?;
        self.proceed(thread, None)
    }

    pub(super) fn on_exit(&mut self, tid: Tid, end: End) -> Result<()> {
        self.unclaimed.remove(&tid);
        if let Some(&Followed { thread, recorded: true, .. }) = self.threads.get(&tid) {
            let ending = match self.engine.stopped(thread, &Stop::Exiting(end)) {
                Ok(_) => {
                    self.mark_fatal_signal(thread, end);
                    Ending::Exit
                }
                Err(_) => Ending::Vanished,
            };
            self.end_stream(tid, ending);
        }
        self.forget(tid);
        // The supervisor may end before the thread has, and that must not kill the rest of its process.
        Tracee(tid).set_options(Tracee::FOLLOW)?;
        Ok(Tracee(tid).resume()?)
    }

    pub(super) fn on_death(&mut self, tid: Tid, end: End) {
        self.unclaimed.remove(&tid);
        self.end_stream(tid, Ending::Vanished);
        self.forget(tid);
        self.marked_fatal.remove(&Pid(tid.0));
        self.root.on_death(tid, end);
    }
}

/// Whether the syscall that a thread is in gave its child the same address space.
fn shares_memory(parent: Thread) -> std::io::Result<bool> {
    let registers = parent.tracee.registers()?;
    let flags = match registers.orig_rax.cast_signed() {
        libc::SYS_vfork => return Ok(true),
        libc::SYS_clone => registers.rdi,
        libc::SYS_clone3 => Memory::open(parent.tid())?.read_word(Address(registers.rdi))?,
        _ => 0,
    };
    Ok(flags & libc::CLONE_VM as u64 != 0)
}
