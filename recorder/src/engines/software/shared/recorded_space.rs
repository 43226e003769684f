//! What is known of one of the program's address spaces. Its threads share this.

use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use object::Object;
use ptrec_raw::{Address, SpaceId};
use rustc_hash::FxHashSet;

use super::code::ProgramCode;
use super::context::EngineContext;
use super::interruptions::Interruptions;
use super::repeatable;
use super::thread_names::{CommFiles, Renaming};
use crate::linux::limits::Resource;
use crate::linux::{Injector, SpaceFiles, Thread, procfs};
use crate::messages::say_once;
use crate::output::jit_files;

pub struct RecordedSpace {
    pub id: SpaceId,
    pub context: Rc<EngineContext>,
    pub code: ProgramCode,
    /// The supervisor wants threads to stop before these addresses, so they are never translated.
    pub breakpoints: FxHashSet<Address>,
    /// If so, glibc may have registered for rseq, and aborts when a new thread cannot.
    pub ran_unrecorded: bool,
    /// Whether `mlockall` with MCL_FUTURE is in force.
    pub locks_new_mappings: bool,
    pub comm_files: CommFiles,
    /// What the latest syscall has done to a thread's name, until the engine has seen to it.
    pub renaming: Option<Renaming>,
    /// The memory that the translator has mapped into the process.
    pub our_mappings: Vec<Range<Address>>,
    pub interruptions: Arc<Interruptions>,
}

impl RecordedSpace {
    pub fn new(thread: Thread, files: &SpaceFiles, context: &Rc<EngineContext>) -> Self {
        let id = context.output.new_space();
        let space = Self {
            id,
            context: Rc::clone(context),
            code: ProgramCode::new(files, id, context),
            breakpoints: FxHashSet::default(),
            ran_unrecorded: false,
            locks_new_mappings: false,
            comm_files: CommFiles::default(),
            renaming: None,
            our_mappings: Vec::new(),
            interruptions: Arc::default(),
        };
        space.warn_of_limits(thread);
        space
    }

    /// Takes over what a fork copies.
    pub fn inherit(&mut self, parent: &Self) {
        self.code.keys = parent.code.keys.clone();
        self.comm_files = parent.comm_files.clone();
        self.ran_unrecorded = parent.ran_unrecorded;
        self.interruptions.inherit(&parent.interruptions);
    }

    /// Called before a program's first instruction.
    pub fn prepare_program(&self, thread: Thread) -> Result<()> {
        if self.context.settings.repeatable {
            repeatable::fix_startup_bytes(thread, &self.code.memory)
                .and_then(|()| repeatable::hide_vdso(thread, &self.code.memory))
                .context("it cannot be made repeatable")?;
        }
        Ok(())
    }

    /// Refuses a program that has already set up something that we would have had to see.
    pub fn check_running_program(&self, thread: Thread) -> Result<()> {
        let status = procfs::Status::of(thread.tid())?;
        if self.context.settings.translates() {
            ensure!(
                !status.words("x86_Thread_features").any(|feature| feature == "shstk"),
                "it has a shadow stack, which translated returns would not pop; record it from its start"
            );
            ensure!(
                !status.has_other_seccomp_filters_than(&procfs::Status::ours()?),
                "its seccomp filter might kill it for the soft engine's syscalls; record it from its start"
            );
        }
        for region in self.code.mappings().read_all(thread.tid())?.iter().filter(|region| region.executable) {
            let Some(file) = region.try_open(thread.tid())?.map(object::ReadCache::new) else { continue };
            if object::File::parse(&file).is_ok_and(|elf| elf.section_by_name("__rseq_cs").is_some()) {
                let path = String::from_utf8_lossy(&region.path);
                bail!(
                    "{path} has rseq critical sections, which tracing would break; record the program from its start"
                );
            }
        }
        Ok(())
    }

    /// Gets ready to run syscalls of ours in a stopped thread.
    pub fn injector(&mut self, thread: Thread) -> io::Result<Injector> {
        Injector::new(thread.tracee, self.code.syscall_instruction(thread.tid())?)
    }

    /// Records the names that runtimes have given to generated code. The last thread to leave calls this.
    pub fn record_generated_names(&self, thread: Thread) {
        if self.code.has_generated_code() {
            jit_files::record_names(thread, self.id, self.code.mappings().jitdumps(), &self.context.output);
        }
    }

    /// Takes our memory out of a process that runs on unrecorded. The thread is its last recorded one, and is stopped.
    pub fn unmap_ours(&mut self, thread: Thread) -> io::Result<()> {
        if self.our_mappings.is_empty() {
            return Ok(());
        }
        let mut injector = self.injector(thread)?;
        for range in self.our_mappings.drain(..) {
            injector.syscall(libc::SYS_munmap, &[range.start.0, range.end.0 - range.start.0])?;
        }
        Ok(())
    }

    /// Tells the user of the program's limits that recording makes it reach sooner.
    pub fn warn_of_limits(&self, thread: Thread) {
        let limit = |resource: Resource| resource.limit_of(thread.tid()).ok().flatten();
        if let Some(seconds) = limit(Resource::CpuSeconds) {
            say_once(format_args!(
                "warning: recording takes CPU time in the program, which counts against its `ulimit -t` of {seconds}s"
            ));
        }
        if let Some(bytes) = limit(Resource::AddressSpace).filter(|_| self.context.settings.translates()) {
            say_once(format_args!(
                "warning: the soft engine maps about 70 MB into each process, which counts against its `ulimit -v` of {}",
                ptrec_cli::file_size(bytes)
            ));
        }
    }
}
