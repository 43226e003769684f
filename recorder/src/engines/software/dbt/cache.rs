//! An address space's translations, and the links between them.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use anyhow::{Context, Result};
use ptrec_raw::Address;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::area::{AREA_BYTES, Area};
use super::arena::{Arena, Mapper, Piece, REACH};
use super::assembler::{Assembler, Offset};
use super::emit::{self, CHAIN_LINK, INDIRECT_ENTRY, Site};
use super::hot::Heat;
use super::path::Path;
use super::point::{Place, Point, Spilled};
use super::routes::FragmentId;
use super::runtime::{self, Routine, class};
use super::script::Scripts;
use crate::engines::software::code::page_of;
use crate::engines::software::{syscalls, thread_names};
use crate::linux::{Doorbell, Injector, SharedMemory};

/// The first arena begins with a table from the low sixteen bits of an address to a chain of fragments, and one from
/// a syscall's number to its class.
const TABLE_ENTRIES: usize = 1 << 16;
const CLASSES_OFFSET: usize = 8 * TABLE_ENTRIES;
const TABLES_BYTES: usize = CLASSES_OFFSET + (1 << 16);
const ARENA_BYTES: usize = 32 << 20;
/// An arena takes no more fragments when it has less room than this. The rest is for bridges.
const ARENA_RESERVE: usize = 2 << 20;
const MOST_AREAS_AT_ONCE: usize = 64;

#[derive(Default)]
pub struct Cache {
    pub heat: Heat,
    arenas: Vec<Arena>,
    scripts: Option<Arc<Scripts>>,
    fragments: Vec<Fragment>,
    points: Vec<(Offset, Point)>,
    targets: FxHashMap<Address, Target>,
    chains: FxHashMap<u16, SmallVec<[FragmentId; 4]>>,
    by_page: BTreeMap<Address, Vec<FragmentId>>,
    /// Gigabytes of address space that have no room for an arena.
    crowded: FxHashSet<u64>,
    mapped: Vec<Range<Address>>,
    bell: Option<Address>,
    free_areas: Vec<Area>,
    area_count: usize,
    steps_descriptor_syscalls: bool,
}

struct Fragment {
    start: Address,
    arena: usize,
    address: Address,
    entry: Offset,
    /// Its part of [`Cache::points`].
    points: Range<u32>,
    is_live: bool,
}

impl Fragment {
    fn entry(&self) -> Address {
        self.address.plus(self.entry.0.into())
    }
}

/// An address that the program goes to.
#[derive(Default)]
struct Target {
    fragment: Option<FragmentId>,
    /// The jumps that lead here, or will.
    incoming: SmallVec<[(FragmentId, Offset); 2]>,
    is_indirect: bool,
}

impl Cache {
    pub fn is_mapped(&self) -> bool {
        !self.mapped.is_empty()
    }

    /// Our memory in the traced process.
    pub fn mapped(&self) -> &[Range<Address>] {
        &self.mapped
    }

    /// Sets whether translated code hands back the syscalls of [`thread_names::ON_DESCRIPTORS`].
    pub fn step_descriptor_syscalls(&mut self, wanted: bool) {
        if std::mem::replace(&mut self.steps_descriptor_syscalls, wanted) != wanted {
            self.classify_descriptor_syscalls();
        }
    }

    fn classify_descriptor_syscalls(&self) {
        let Some(first) = self.arenas.first() else { return };
        let class = if self.steps_descriptor_syscalls { class::STEPPED } else { class::ORDINARY };
        for number in thread_names::ON_DESCRIPTORS {
            first.memory.u8s()[CLASSES_OFFSET + number as usize].store(class, Release);
        }
    }

    /// Whether some arena can take more fragments, however far it is from the code.
    pub fn has_room(&self) -> bool {
        self.arenas.iter().any(|arena| arena.room() > ARENA_RESERVE)
    }

    /// Has the code around `address` translated into any arena, because no nearer one can be had.
    pub fn do_without_near_arena(&mut self, address: Address) {
        self.crowded.insert(address.0 >> 30);
    }

    pub fn unmap(&mut self, injector: &mut Injector) -> io::Result<()> {
        let mut unmap = |range: Range<Address>| {
            injector.syscall(libc::SYS_munmap, &[range.start.0, range.end.0 - range.start.0])
        };
        self.mapped.drain(..).try_for_each(|range| unmap(range).map(drop))
    }

    /// The arena for code at `address`. `None` means that a new one is wanted.
    pub fn arena_for(&self, address: Address, is_in_file: bool) -> Option<usize> {
        // Data below 2 GiB has absolute addresses.
        let wants_near = is_in_file && address.0 >> 31 != 0 && !self.crowded.contains(&(address.0 >> 30));
        let suits = |arena: &Arena| {
            arena.room() > ARENA_RESERVE && (!wants_near || arena.start.0.abs_diff(address.0) < REACH)
        };
        self.arenas.iter().position(suits)
    }

    /// Maps an arena for code at `address`, near `neighbour`.
    pub fn add_arena(
        &mut self,
        mapper: &mut Mapper,
        address: Address,
        neighbour: Address,
        repeatable: bool,
    ) -> Result<()> {
        let memory =
            SharedMemory::new(ARENA_BYTES).context("there is no shared memory for translated code")?;
        let range = mapper.map(&memory, neighbour, true)?;
        if range.start.0.abs_diff(address.0) >= REACH {
            self.crowded.insert(address.0 >> 30);
        }
        let arena = Arena::new(memory, range.start, if self.arenas.is_empty() { TABLES_BYTES } else { 0 });
        if self.arenas.is_empty() {
            let miss = arena.runtime.plus(runtime::offset_of(Routine::IndirectMiss));
            (0..TABLE_ENTRIES as u64).for_each(|entry| arena.set_word(arena.start.plus(8 * entry), miss.0));
            let classes = (syscalls::STEPPED.into_iter().map(|number| (number, class::STEPPED)))
                .chain(syscalls::reported(repeatable).map(|number| (number, class::REPORTED)))
                .chain([(libc::SYS_rt_sigreturn, class::SIGRETURN)])
                .chain([(libc::SYS_open, class::OPEN), (libc::SYS_openat, class::OPEN_AT)])
                .chain([libc::SYS_exit, libc::SYS_exit_group].map(|number| (number, class::EXIT)));
            classes
                .for_each(|(number, class)| arena.memory.write(CLASSES_OFFSET + number as usize, &[class]));
        }
        self.arenas.push(arena);
        self.classify_descriptor_syscalls();
        self.mapped.push(range);
        Ok(())
    }

    pub fn first_arena(&self) -> Option<Address> {
        self.arenas.first().map(|arena| arena.start)
    }

    pub fn table(&self) -> Address {
        self.arenas[0].start
    }

    pub fn classes(&self) -> Address {
        self.table().plus(CLASSES_OFFSET as u64)
    }

    pub fn routine(&self, routine: Routine) -> Address {
        self.arenas[0].runtime.plus(runtime::offset_of(routine))
    }

    pub fn scripts(&mut self) -> Result<&Arc<Scripts>> {
        Ok(match &mut self.scripts {
            Some(scripts) => scripts,
            none => none.insert(Arc::new(Scripts::new().context("there is no memory for the translator")?)),
        })
    }

    pub fn take_area(&mut self) -> Option<(Area, Address)> {
        self.bell.and_then(|bell| Some((self.free_areas.pop()?, bell)))
    }

    pub fn give_back(&mut self, area: Area) {
        self.free_areas.push(area);
    }

    /// Maps as many areas again as there are, so that a program with many threads needs few segments.
    pub fn add_areas(&mut self, mapper: &mut Mapper, bell: &Doorbell) -> Result<()> {
        if self.bell.is_none() {
            let range = mapper.map(bell.memory(), self.table(), false)?;
            self.bell = Some(range.start);
            self.mapped.push(range);
        }
        // While it is being mapped, it counts against the program's limit on locked memory.
        let count = if mapper.locks_new_mappings { 1 } else { self.area_count.clamp(1, MOST_AREAS_AT_ONCE) };
        let memory =
            Arc::new(SharedMemory::new(count * AREA_BYTES).context("there is no shared memory for its log")?);
        let range = mapper.map(&memory, self.table(), false)?;
        let area = |offset: usize| Area {
            memory: Arc::clone(&memory),
            offset,
            address: range.start.plus(offset as u64),
        };
        self.free_areas.extend((0..count).map(|index| area(index * AREA_BYTES)));
        self.area_count += count;
        self.mapped.push(range);
        Ok(())
    }

    pub fn is_live(&self, fragment: FragmentId) -> bool {
        self.fragments[fragment.0 as usize].is_live
    }

    /// Where the translation of `address` is entered.
    pub fn entry(&self, address: Address) -> Option<Address> {
        Some(self.fragments[self.targets.get(&address)?.fragment?.0 as usize].entry())
    }

    /// Translates a path, and makes all jumps to its start lead there. Returns its direct exits' targets.
    pub fn install(
        &mut self,
        path: &Path,
        arena: usize,
    ) -> Result<impl DoubleEndedIterator<Item = Address> + use<>> {
        let scripts = Arc::clone(self.scripts()?);
        let steps = path.steps.iter().map(|step| step.decoded.retired(step.taken));
        let exits = scripts.add_route(steps, path.address_after(path.steps.len() - 1), path.generation);
        let (id, address, runtime) =
            (exits.fragment, self.arenas[arena].next_address(), self.arenas[arena].runtime);
        let emitted = emit::emit(path, Site { address, runtime, table: self.table() }, exits);
        // Ids are positions, so a failure must take its place too.
        self.fragments.push(Fragment {
            start: path.start,
            arena,
            address,
            entry: Offset(0),
            points: 0..0,
            is_live: false,
        });
        let emitted = emitted?;
        self.arenas[arena].append(Piece::Fragment(id), &emitted.bytes);
        let points = self.points.len() as u32..(self.points.len() + emitted.points.len()) as u32;
        self.points.extend(emitted.points);
        let fragment = &mut self.fragments[id.0 as usize];
        (fragment.entry, fragment.points, fragment.is_live) = (emitted.entry, points, true);
        for &(address, link) in &emitted.links {
            let target = self.targets.entry(address).or_default();
            target.incoming.push((id, link));
            if let Some(translated) = target.fragment {
                self.link(id, link, self.fragments[translated.0 as usize].entry());
            }
        }
        let mut last_page = None;
        for page in path
            .steps
            .iter()
            .flat_map(|step| [step.decoded.address(), Address(step.decoded.end().0 - 1)])
            .map(page_of)
        {
            if last_page.replace(page) != Some(page) {
                let ids = self.by_page.entry(page).or_default();
                ids.extend((ids.last() != Some(&id)).then_some(id));
            }
        }
        self.retarget(path.start, Some(id));
        Ok(emitted.links.into_iter().map(|(target, _)| target))
    }

    /// Lets indirect branches find the translation of `address`, now and after any retranslation.
    pub fn add_to_table(&mut self, address: Address) {
        let target = self.targets.entry(address).or_default();
        if !std::mem::replace(&mut target.is_indirect, true) {
            let fragment = target.fragment;
            self.rechain(address, None, fragment);
        }
    }

    /// Discards the fragments that hold any byte of this range. A thread that is in one runs on to its exit.
    pub fn discard(&mut self, range: Range<Address>) {
        let Some(scripts) = self.scripts.clone() else { return };
        let (routes, mut outdated) = (scripts.routes(), Vec::new());
        for (_, ids) in self.by_page.range_mut(page_of(range.start)..range.end) {
            ids.retain(|id| self.fragments[id.0 as usize].is_live);
            let overlaps = |id: &&FragmentId| {
                routes.steps(**id).iter().any(|step| step.address < range.end && range.start < step.end())
            };
            outdated.extend(ids.iter().filter(overlaps));
        }
        outdated.into_iter().for_each(|id| self.discard_fragment(id));
    }

    /// The state at an address in translated code, and the fragment that it belongs to.
    pub fn point_at(&self, address: Address) -> Option<(Point, Option<FragmentId>)> {
        let (start, piece) = self.arenas.iter().find_map(|arena| arena.piece_at(address))?;
        let offset = address.0 - start.0;
        match piece {
            Piece::Runtime => Some((runtime::point_at(offset as usize)?, None)),
            Piece::Bridge => Some((Point { place: Place::LastExit, spilled: Spilled::USUAL }, None)),
            Piece::Fragment(id) => {
                let Range { start, end } = self.fragments[id.0 as usize].points;
                let points = &self.points[start as usize..end as usize];
                Some((points.iter().rfind(|(at, _)| u64::from(at.0) <= offset)?.1, Some(id)))
            }
        }
    }

    pub fn discard_fragment(&mut self, id: FragmentId) {
        let fragment = &mut self.fragments[id.0 as usize];
        if std::mem::take(&mut fragment.is_live) {
            let start = fragment.start;
            self.retarget(start, None);
        }
    }

    /// Makes all ways to `address` lead to this fragment, or to the supervisor.
    fn retarget(&mut self, address: Address, new: Option<FragmentId>) {
        let target = self.targets.entry(address).or_default();
        let (old, is_indirect) = (std::mem::replace(&mut target.fragment, new), target.is_indirect);
        let mut incoming = std::mem::take(&mut target.incoming);
        if let Some(old) = old {
            self.fragments[old.0 as usize].is_live = false;
        }
        let entry = self.entry(address);
        for &(source, link) in &incoming {
            // A thread may still be in a discarded fragment, and must not get from there to another.
            let Fragment { arena, is_live, .. } = self.fragments[source.0 as usize];
            let miss = self.arenas[arena].runtime.plus(runtime::offset_of(Routine::DirectMiss));
            self.link(source, link, entry.filter(|_| is_live).unwrap_or(miss));
        }
        incoming.retain(|(source, _)| self.fragments[source.0 as usize].is_live);
        self.targets.entry(address).or_default().incoming = incoming;
        if is_indirect {
            self.rechain(address, old, new);
        }
    }

    fn link(&mut self, source: FragmentId, link: Offset, destination: Address) {
        let source = &self.fragments[source.0 as usize];
        let (arena, displacement) = (&mut self.arenas[source.arena], source.address.plus(link.0.into()));
        if arena.redirect(displacement, destination) {
            return;
        }
        let (start, mut bridge) = (arena.next_address(), Assembler::new(arena.next_address()));
        bridge.jump_through(start.plus(6));
        bridge.put(&destination.0.to_le_bytes());
        if arena.room() >= bridge.bytes.len() {
            arena.append(Piece::Bridge, &bridge.bytes);
            arena.redirect(displacement, start);
        } else {
            arena.redirect(displacement, arena.runtime.plus(runtime::offset_of(Routine::DirectMiss)));
        }
    }

    /// Replaces a fragment in the chain for `address`. A thread that is walking the chain misses at worst.
    fn rechain(&mut self, address: Address, old: Option<FragmentId>, new: Option<FragmentId>) {
        let (miss, key) = (self.routine(Routine::IndirectMiss), address.0 as u16);
        let chain = self.chains.entry(key).or_default();
        chain.retain(|id| Some(*id) != old);
        chain.extend(new);
        let mut next = miss;
        for fragment in chain.iter().map(|id| &self.fragments[id.0 as usize]) {
            self.arenas[fragment.arena].set_word(fragment.address.plus(CHAIN_LINK.0.into()), next.0);
            next = fragment.address.plus(INDIRECT_ENTRY.0.into());
        }
        self.arenas[0].set_word(self.table().plus(8 * u64::from(key)), next.0);
        if let Some(old) = old.map(|id| &self.fragments[id.0 as usize]) {
            self.arenas[old.arena].set_word(old.address.plus(CHAIN_LINK.0.into()), miss.0);
        }
    }
}
