//! What the threads of one address space share.

use std::io;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use object::Object;
use ptrec_raw::{Address, SpaceId};
use rustc_hash::FxHashSet;

use super::code::Code;
use super::soft::Cache;
use super::{Settings, repeatable};
use crate::engine::Thread;
use crate::linux::{Injector, procfs};
use crate::only::Only;
use crate::output::Output;

pub struct Space {
    pub id: SpaceId,
    pub settings: Settings,
    pub code: Code,
    /// Threads stop before these addresses.
    pub watched: FxHashSet<Address>,
    /// If so, glibc may have registered for rseq, and aborts when a new thread cannot.
    pub ran_unrecorded: bool,
    pub cache: Cache,
    output: Arc<Output>,
}

impl Space {
    pub fn new(
        thread: Thread,
        output: &Arc<Output>,
        settings: Settings,
        only: Option<Rc<Only>>,
    ) -> Result<Self> {
        let id = output.new_space();
        let code = Code::new(thread.tid(), id, output, only).context("its memory cannot be read")?;
        Ok(Self {
            id,
            settings,
            code,
            watched: FxHashSet::default(),
            ran_unrecorded: false,
            cache: Cache::default(),
            output: Arc::clone(output),
        })
    }

    /// Called before a program's first instruction.
    pub fn prepare_program(&self, thread: Thread) -> Result<()> {
        if self.settings.repeatable {
            repeatable::fix_startup_bytes(thread, &self.code.memory)?;
            repeatable::hide_vdso(thread, &self.code.memory)?;
        }
        Ok(())
    }

    /// Refuses a program that has already set up something that we would have had to see.
    pub fn check_running_program(&self, thread: Thread) -> Result<()> {
        let filters = |status: procfs::Status| (status.number("Seccomp"), status.number("Seccomp_filters"));
        if self.settings.translates
            && filters(procfs::Status::of(thread.tid())?) != filters(procfs::Status::ours()?)
        {
            bail!(
                "its seccomp filter might kill it for the soft engine's syscalls; record it from its start"
            );
        }
        for region in self.code.maps(thread.tid())?.iter().filter(|region| region.executable) {
            let Some(file) = region.open(thread.tid()).map(object::ReadCache::new) else { continue };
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
