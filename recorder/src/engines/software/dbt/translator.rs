//! The translator of one address space: what is translated, and when.
//!
//! **On demand.** A thread that reaches code with no fragment waits while that is translated.
//!
//! **Ahead.** Cold code misses again almost at once, and each miss is a round trip between two CPUs. So once the thread
//! has its answer, the supervisor goes on to translate where the new fragment leads, until the next request comes. It
//! does so only in read-only modules that have begun to run. Reading those has no effect that running them would not
//! have.
//!
//! **From history.** If earlier processes have run the same program, a miss also brings what they ran next.
//!
//! **Again.** Hot code is retranslated along its hot paths.
//!
//! A fragment may be installed only after those that its bytes replace have been invalidated. Otherwise a thread could
//! run old code after new, and its stream, whose generation never goes back, would show the wrong bytes.

use std::sync::Arc;

use anyhow::{Context, Result};
use ptrec_raw::{Address, Generation, Tid};

use super::cache::{CodeCache, Mapper, SpareMemory, ThreadMemoryPool, UnitId};
use super::history::ProgramHistory;
use super::hot_paths::{HotPath, HotPathSelector};
use super::pack::{FragmentId, ThreadLog};
use super::runtime::{SyscallClass, ThreadMemory};
use super::translate::{Entrances, FetchCode, FragmentBuilder};
use crate::engines::software::shared::code::{ProgramCode, Stability, UnpatchedPage};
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
    pub history: ProgramHistory,
    /// The addresses that the fragments since the last miss lead to, with the likeliest last.
    successors: Vec<Address>,
}

/// What has come of a miss.
pub(super) enum Lookup {
    Found(FragmentId),
    /// The instruction there is not one that is translated.
    MustStep,
    /// A cache unit must be mapped first, which takes a stopped thread.
    NeedsUnit,
}

/// Reads code through one of the address space's threads.
struct LiveCode<'a> {
    tid: Tid,
    code: &'a mut ProgramCode,
}

impl FetchCode for LiveCode<'_> {
    fn unpatched_page(&mut self, address: Address) -> Option<UnpatchedPage> {
        self.code.unpatched_page(self.tid, address)
    }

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
    pub fn new(space: RecordedSpace, history: ProgramHistory, spare: SpareMemory) -> Self {
        let counters = Arc::clone(&space.context.counters);
        Self {
            space,
            cache: CodeCache::new(spare, Arc::clone(&counters)),
            counters,
            thread_memory: ThreadMemoryPool::default(),
            hot_paths: HotPathSelector::default(),
            history,
            successors: Vec::new(),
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
        self.history.remember(self.space.code.mappings(), self.cache.take_starts_that_ran());
        self.space.our_mappings.clear();
        // No thread will want another unit here.
        self.cache = CodeCache::new(SpareMemory::default(), Arc::clone(&self.counters));
        self.thread_memory = ThreadMemoryPool::default();
        self.hot_paths = HotPathSelector::default();
    }

    /// Maps a cache unit into a stopped thread's process, if the code at `address` wants one.
    pub(super) fn ensure_unit(&mut self, thread: Thread, address: Address) -> Result<()> {
        Mapper::run(thread, &mut self.space, |mapper| self.cache.ensure_unit(mapper, address))?;
        // A fork's child may have `comm` files open before it has a table of syscall classes.
        self.catch_up();
        Ok(())
    }

    /// Memory for a thread that is stopped at `address`, and where its process has the doorbell.
    pub(super) fn take_thread_memory(
        &mut self,
        thread: Thread,
        address: Address,
        doorbell: &Doorbell,
    ) -> Result<(ThreadMemory, Address)> {
        Mapper::run(thread, &mut self.space, |mapper| {
            self.cache.ensure_unit(mapper, address)?;
            let neighbour = self.cache.start().context("it has no code cache")?;
            loop {
                if let Some(taken) = self.thread_memory.take() {
                    return Ok(taken);
                }
                self.thread_memory.grow(mapper, doorbell, neighbour)?;
            }
        })
    }

    pub(super) fn give_back_thread_memory(&mut self, memory: ThreadMemory) {
        self.thread_memory.give_back(memory);
    }

    /// Finds or makes the fragment for an address that a thread has reached.
    pub(super) fn look_up(&mut self, tid: Tid, address: Address) -> Result<Lookup> {
        self.successors.clear();
        if let Some(id) = self.cache.fragment_at(address) {
            return Ok(Lookup::Found(id));
        }
        let started = self.counters.translating.now();
        self.space.code.refresh(tid, address)?;
        let Some(unit) = self.cache.units().choose(&self.space.code, address) else {
            return Ok(Lookup::NeedsUnit);
        };
        self.translate(tid, address, unit)?;
        // The thread would run these faster than they can be translated, so it may as well wait.
        if let Some(expected) = self.history.expected_from(self.space.code.mappings(), address) {
            for (address, entrances) in expected {
                self.cache.require_entrances(address, entrances);
                if self.translate_ahead(tid, address)? {
                    self.counters.fragments_translated_from_history.increment();
                }
            }
            self.successors.clear();
        }
        self.counters.translating.add_since(started);
        Ok(self.cache.fragment_at(address).map_or(Lookup::MustStep, Lookup::Found))
    }

    /// Translates some of what may run after the latest miss, depth first, until the doorbell rings.
    pub(super) fn look_ahead(&mut self, tid: Tid, doorbell: &Doorbell) -> Result<()> {
        let started = self.counters.translating.now();
        for _ in 0..LOOK_AHEAD {
            let Some(address) = self.successors.pop().filter(|_| !doorbell.has_rung()) else { break };
            self.translate_ahead(tid, address)?;
        }
        self.counters.translating.add_since(started);
        Ok(())
    }

    /// Samples the chunk that the supervisor is about to pack, now and then, and retranslates what is hot in it.
    pub fn retranslate_hot_paths(&mut self, tid: Tid, log: &ThreadLog) {
        if !self.hot_paths.count_chunk(log) {
            return;
        }
        let started = self.counters.hot_paths.now();
        let Some(ids) = log.sample() else { return };
        for path in self.hot_paths.select(log, &ids, |fragment| self.cache.is_live(fragment)) {
            // After a failure the present fragment stays, which is only slower.
            match self.retranslate(tid, &path) {
                Some(()) => self.counters.hot_paths_retranslated.increment(),
                None => self.counters.failed_retranslations.increment(),
            }
        }
        self.counters.hot_paths.add_since(started);
    }

    /// Makes a straight fragment, and returns the number of its instructions. `None` if the first must be stepped.
    fn translate(&mut self, tid: Tid, address: Address, unit: UnitId) -> Result<Option<usize>> {
        panic_point("translate");
        let is_translated = |address| self.cache.fragment_at(address).is_some();
        let list = builder(tid, &mut self.space).straight(address, is_translated);
        self.catch_up();
        let Some(list) = list else { return Ok(None) };
        // A return will come there, and it need not miss once the fragment exists.
        if let Some(return_address) = list.return_address() {
            self.cache.require_entrances(return_address, Entrances::INDIRECT);
            self.successors.push(return_address);
        }
        let instructions = list.instructions.len();
        self.cache.install(list, unit, |target| self.successors.push(target))?;
        self.counters.fragments_translated.increment();
        self.counters.instructions_translated.add(instructions);
        Ok(Some(instructions))
    }

    /// Translates code that no thread has asked for, if that is of use and has no effect. Returns whether it has.
    fn translate_ahead(&mut self, tid: Tid, address: Address) -> Result<bool> {
        if self.cache.fragment_at(address).is_none()
            && self.space.code.mappings().is_in_running_read_only_module(address)
            && let Some(unit) = self.cache.units().choose(&self.space.code, address)
            && let Some(instructions) = self.translate(tid, address, unit)?
        {
            self.counters.fragments_translated_ahead.increment();
            self.counters.instructions_translated_ahead.add(instructions);
            return Ok(true);
        }
        Ok(false)
    }

    /// Translates as much of a path as still is the program's code.
    fn retranslate(&mut self, tid: Tid, path: &HotPath) -> Option<()> {
        let start = path.instructions.first()?.address();
        let unit = self.cache.units().choose(&self.space.code, start)?;
        self.space.code.refresh_pages(tid, start).ok()?;
        let list = builder(tid, &mut self.space).along(&path.instructions, path.next);
        self.catch_up();
        self.cache.install(list?, unit, |_| {}).ok()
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
