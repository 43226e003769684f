//! The translator of one address space: what is translated, and when.
//!
//! **On demand.** A thread that reaches code with no fragment waits while that is translated.
//!
//! **Ahead.** Cold code misses again almost at once, and each miss is a round trip between two CPUs. So once the thread
//! has its answer, the supervisor goes on to translate where the new fragment leads, until the next request comes. It
//! does so only in read-only modules that have begun to run. Reading those has no effect that running them would not
//! have.
//!
//! **Again.** Hot code is retranslated along its hot paths.
//!
//! A fragment may be installed only after those that its bytes replace have been invalidated. Otherwise a thread could
//! run old code after new, and its stream, whose generation never goes back, would show the wrong bytes.

use std::sync::Arc;

use anyhow::{Context, Result};
use ptrec_raw::{Address, Generation, Tid};

use super::cache::{CodeCache, Mapper, NoRoom, ThreadMemoryPool, UnitId, needs_near_unit};
use super::hot_paths::{HotPath, HotPathSelector};
use super::pack::ThreadLog;
use super::runtime::{CacheAddress, SyscallClass, ThreadMemory};
use super::translate::{FetchCode, FragmentBuilder};
use crate::engines::software::shared::code::{ProgramCode, Stability};
use crate::engines::software::shared::counters::Counters;
use crate::engines::software::shared::instruction::Decoded;
use crate::engines::software::shared::recorded_space::RecordedSpace;
use crate::linux::{Doorbell, Thread};
use crate::panic_point::panic_point;

/// How many addresses are considered for translation after each miss. More would also translate more that never runs.
const LOOK_AHEAD: usize = 12;

/// Under the `step` engine, this holds only its address space.
pub struct Translator {
    pub space: RecordedSpace,
    pub(super) cache: CodeCache,
    pub(super) counters: Arc<Counters>,
    thread_memory: ThreadMemoryPool,
    hot_paths: HotPathSelector,
}

/// What has come of a miss.
pub(super) enum Lookup {
    Found(CacheAddress),
    /// The instruction there is not one that is translated.
    MustStep,
    /// A cache unit must be mapped first, which takes a stopped thread.
    NeedsUnit,
}

/// The addresses that the latest fragments lead to, with the likeliest last.
#[derive(Default)]
pub(super) struct Successors(Vec<Address>);

/// Reads code through one of the address space's threads.
struct LiveCode<'a> {
    tid: Tid,
    code: &'a mut ProgramCode,
}

impl FetchCode for LiveCode<'_> {
    fn fetch(&mut self, address: Address) -> Option<(Decoded, Stability)> {
        self.code.fetch(self.tid, address)
    }

    fn forbidding_keys(&self, address: Address) -> u32 {
        self.code.keys.bits_that_forbid_reading(address)
    }

    fn publish(&mut self, address: Address, bytes: &[u8]) -> Generation {
        self.code.publish(address, bytes)
    }
}

impl Translator {
    pub fn new(space: RecordedSpace) -> Self {
        let counters = Arc::clone(&space.context.counters);
        Self {
            space,
            cache: CodeCache::new(Arc::clone(&counters)),
            counters,
            thread_memory: ThreadMemoryPool::default(),
            hot_paths: HotPathSelector::default(),
        }
    }

    /// Brings the code cache up to date with [`Self::space`].
    ///
    /// Whoever has fetched code or applied a syscall's effects must call this before the thread runs on.
    pub fn catch_up(&mut self) {
        for range in self.space.code.take_outdated() {
            self.cache.invalidate(range);
        }
        let may_rename = self.space.comm_files.any_is_open();
        self.cache.set_descriptor_syscalls(if may_rename {
            SyscallClass::Stepped
        } else {
            SyscallClass::Ordinary
        });
    }

    pub fn set_breakpoints(&mut self, addresses: &[Address]) {
        self.space.breakpoints = addresses.iter().copied().collect();
        for &address in addresses {
            self.cache.invalidate(address..address.plus(1));
        }
    }

    /// Lets go of all memory, when the last thread has left. The process may have exec'd, and have none of ours any
    /// more.
    pub fn close(&mut self) {
        self.space.our_mappings.clear();
        self.cache = CodeCache::new(Arc::clone(&self.counters));
        self.thread_memory = ThreadMemoryPool::default();
        self.hot_paths = HotPathSelector::default();
    }

    /// Maps a cache unit into a stopped thread's process, if the code at `address` wants one.
    pub(super) fn ensure_unit(&mut self, thread: Thread, address: Address) -> Result<()> {
        if self.cache.entry(address).is_some() {
            return Ok(());
        }
        let code = &mut self.space.code;
        code.refresh(thread.tid(), address)?;
        if self.cache.units.choose(code, address).is_some() {
            return Ok(());
        }
        // If any unit will do, it goes near the vDSO, and so near the libraries, which will want one anyway.
        let near_libraries = match self.cache.start() {
            Some(start) => start,
            None => code.syscall_instruction(thread.tid())?,
        };
        let neighbour = if needs_near_unit(code, address) { address } else { near_libraries };
        let added = self.cache.units.add(&mut Mapper::new(thread, &mut self.space)?, address, neighbour);
        match added {
            Err(error) if error.is::<NoRoom>() && self.cache.units.has_room() => {
                self.cache.units.give_up_on_near_unit(address);
            }
            added => added?,
        }
        // A fork's child may have `comm` files open before it has a table of syscall classes.
        self.catch_up();
        Ok(())
    }

    /// Memory for a stopped thread, and where its process has the doorbell. There must be a cache unit.
    pub(super) fn take_thread_memory(
        &mut self,
        thread: Thread,
        doorbell: &Doorbell,
    ) -> Result<(ThreadMemory, Address)> {
        loop {
            if let Some(taken) = self.thread_memory.take() {
                return Ok(taken);
            }
            let neighbour = self.cache.start().context("it has no code cache")?;
            self.thread_memory.grow(&mut Mapper::new(thread, &mut self.space)?, doorbell, neighbour)?;
        }
    }

    pub(super) fn give_back_thread_memory(&mut self, memory: ThreadMemory) {
        self.thread_memory.give_back(memory);
    }

    /// Finds or makes the fragment for an address that a thread has reached.
    pub(super) fn look_up(
        &mut self,
        tid: Tid,
        address: Address,
        successors: &mut Successors,
    ) -> Result<Lookup> {
        if let Some(entry) = self.cache.entry(address) {
            return Ok(Lookup::Found(entry));
        }
        let counters = Arc::clone(&self.counters);
        let _timing = counters.translating.start();
        self.space.code.refresh(tid, address)?;
        let Some(unit) = self.cache.units.choose(&self.space.code, address) else {
            return Ok(Lookup::NeedsUnit);
        };
        self.translate(tid, address, unit, successors)?;
        Ok(self.cache.entry(address).map_or(Lookup::MustStep, Lookup::Found))
    }

    /// Translates some of what may run next, depth first, until the doorbell rings.
    pub(super) fn look_ahead(
        &mut self,
        tid: Tid,
        mut successors: Successors,
        doorbell: &Doorbell,
    ) -> Result<()> {
        let counters = Arc::clone(&self.counters);
        let _timing = counters.translating.start();
        for _ in 0..LOOK_AHEAD {
            let Some(address) = successors.0.pop().filter(|_| !doorbell.has_rung()) else { break };
            if self.cache.entry(address).is_none()
                && self.space.code.mappings().is_in_running_read_only_module(address)
                && let Some(unit) = self.cache.units.choose(&self.space.code, address)
                && let Some(instructions) = self.translate(tid, address, unit, &mut successors)?
            {
                counters.fragments_translated_ahead.increment();
                counters.instructions_translated_ahead.add(instructions);
            }
        }
        Ok(())
    }

    /// Samples the chunk that the supervisor is about to pack, now and then, and retranslates what is hot in it.
    pub fn retranslate_hot_paths(&mut self, tid: Tid, log: &ThreadLog) {
        if !self.hot_paths.count_chunk(log) {
            return;
        }
        let counters = Arc::clone(&self.counters);
        let _timing = counters.hot_paths.start();
        let Some(ids) = log.sample() else { return };
        for path in self.hot_paths.select(log, &ids, |fragment| self.cache.is_live(fragment)) {
            // After a failure the present fragment stays, which is only slower.
            match self.retranslate(tid, &path) {
                Some(()) => counters.hot_paths_retranslated.increment(),
                None => counters.failed_retranslations.increment(),
            }
        }
    }

    /// Makes a straight fragment, and returns the number of its instructions. `None` if the first must be stepped.
    fn translate(
        &mut self,
        tid: Tid,
        address: Address,
        unit: UnitId,
        successors: &mut Successors,
    ) -> Result<Option<usize>> {
        panic_point("translate");
        let list =
            builder(tid, &mut self.space).straight(address, |address| self.cache.entry(address).is_some());
        self.catch_up();
        let Some(list) = list else { return Ok(None) };
        // A return will come there, and it need not miss once the fragment exists.
        if let Some(return_address) = list.return_address() {
            self.cache.add_indirect_target(return_address);
            successors.0.push(return_address);
        }
        successors.0.extend(self.cache.install(&list, unit)?.rev());
        self.counters.fragments_translated.increment();
        self.counters.instructions_translated.add(list.instructions.len());
        Ok(Some(list.instructions.len()))
    }

    /// Translates as much of a path as still is the program's code.
    fn retranslate(&mut self, tid: Tid, path: &HotPath) -> Option<()> {
        let start = path.instructions.first()?.address;
        let unit = self.cache.units.choose(&self.space.code, start)?;
        self.space.code.refresh_pages(tid, start).ok()?;
        let list = builder(tid, &mut self.space).along(&path.instructions, path.next);
        self.catch_up();
        self.cache.install(&list?, unit).ok().map(drop)
    }
}

fn builder(tid: Tid, space: &mut RecordedSpace) -> FragmentBuilder<'_, LiveCode<'_>> {
    FragmentBuilder {
        code: LiveCode { tid, code: &mut space.code },
        breakpoints: &space.breakpoints,
        emulates_cpuid: space.context.settings.cpuid.is_some(),
        logs_addresses: space.context.settings.memory,
    }
}
