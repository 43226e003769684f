//! What the threads of one address space share.

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use object::Object;
use ptrec_raw::{Address, SpaceId};
use rustc_hash::FxHashSet;

use super::code::Code;
use super::dbt::Cache;
use super::thread_names::{CommFiles, Renaming};
use super::{Settings, repeatable};
use crate::engines::Thread;
use crate::linux::limits::Resource;
use crate::linux::{Injector, SpaceFiles, procfs};
use crate::only::Only;
use crate::output::Output;
use crate::say_once;

pub struct Space {
    pub id: SpaceId,
    pub settings: Settings,
    pub code: Code,
    /// Threads stop before these addresses.
    pub watched: FxHashSet<Address>,
    /// If so, glibc may have registered for rseq, and aborts when a new thread cannot.
    pub ran_unrecorded: bool,
    /// Whether `mlockall` with MCL_FUTURE is in force.
    pub locks_new_mappings: bool,
    pub comm_files: CommFiles,
    /// What the latest syscall has done to a thread's name, until the engine has seen to it.
    pub renaming: Option<Renaming>,
    pub cache: Cache,
    output: Arc<Output>,
}

impl Space {
    pub fn new(
        thread: Thread,
        files: &SpaceFiles,
        output: &Arc<Output>,
        settings: Settings,
        only: Option<Rc<Only>>,
    ) -> Self {
        name_changed_limits(thread, settings);
        let id = output.new_space();
        Self {
            id,
            settings,
            code: Code::new(files, id, output, only),
            watched: FxHashSet::default(),
            ran_unrecorded: false,
            locks_new_mappings: false,
            comm_files: CommFiles::default(),
            renaming: None,
            cache: Cache::default(),
            output: Arc::clone(output),
        }
    }

    /// Takes over what a fork copies.
    pub fn inherit(&mut self, parent: &Self) {
        self.code.keys = parent.code.keys.clone();
        self.comm_files = parent.comm_files.clone();
        self.cache.step_descriptor_syscalls(self.comm_files.any_is_open());
    }

    /// Called before a program's first instruction.
    pub fn prepare_program(&self, thread: Thread) -> Result<()> {
        if self.settings.repeatable {
            repeatable::fix_startup_bytes(thread, &self.code.memory)
                .and_then(|()| repeatable::hide_vdso(thread, &self.code.memory))
                .context("it cannot be made repeatable")?;
        }
        Ok(())
    }

    /// Refuses a program that has already set up something that we would have had to see.
    pub fn check_running_program(&self, thread: Thread) -> Result<()> {
        let status = procfs::Status::of(thread.tid())?;
        ensure!(
            !self.settings.translates
                || !status.words("x86_Thread_features").any(|feature| feature == "shstk"),
            "it has a shadow stack, which translated returns would not pop; record it from its start"
        );
        if self.settings.translates && status.has_other_seccomp_filters_than(&procfs::Status::ours()?) {
            bail!(
                "its seccomp filter might kill it for the soft engine's syscalls; record it from its start"
            );
        }
        for region in self.code.maps(thread.tid())?.iter().filter(|region| region.executable) {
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

    pub fn watch(&mut self, addresses: &[Address]) {
        self.watched = addresses.iter().copied().collect();
        for &address in addresses {
            self.cache.discard(address..address.plus(1));
        }
    }

    /// Discards the translations of code that has been replaced or unmapped.
    pub fn discard_outdated(&mut self) {
        for range in self.code.take_outdated() {
            self.cache.discard(range);
        }
    }

    pub fn injector(&mut self, thread: Thread) -> io::Result<Injector> {
        Injector::new(thread.tracee, self.code.syscall_instruction(thread.tid())?)
    }

    /// Called by the last thread to leave. If it runs on, it is stopped.
    pub fn close(&mut self, thread: Thread, runs_on: bool) {
        if self.code.has_generated_code() {
            crate::jit_files::record_names(thread, self.id, &self.code.jitdumps, &self.output);
        }
        let mut cache = std::mem::take(&mut self.cache);
        if runs_on && cache.is_mapped() {
            // If this fails, the memory only stays mapped.
            self.injector(thread).and_then(|mut injector| cache.unmap(&mut injector)).ok();
        }
    }
}

/// Tells the user of the program's limits that recording makes it reach sooner.
pub fn name_changed_limits(thread: Thread, settings: Settings) {
    let limit = |resource: Resource| resource.limit_of(thread.tid()).ok().flatten();
    if let Some(seconds) = limit(Resource::CpuSeconds) {
        say_once(format_args!(
            "warning: recording takes CPU time in the program, which counts against its `ulimit -t` of {seconds}s"
        ));
    }
    if let Some(bytes) = limit(Resource::AddressSpace).filter(|_| settings.translates) {
        say_once(format_args!(
            "warning: the soft engine maps about 70 MB into each process, which counts against its `ulimit -v` of {}",
            ptrec_cli::file_size(bytes)
        ));
    }
}
