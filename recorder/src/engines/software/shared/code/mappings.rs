//! The executable mappings of an address space, and the modules behind them.
//!
//! `/proc/PID/maps` is slow to read. So a mapping is remembered until a syscall touches it, and the file is read again
//! only for an address in no known mapping. A module is copied into the recording when its code is first fetched.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use ptrec_raw::{Address, Tid};
use ptrec_x86::PAGE_SIZE;

use super::only_ranges::OnlyRanges;
use crate::engines::software::shared::context::EngineContext;
use crate::engines::software::shared::instruction::SYSCALL_BYTES;
use crate::linux::{Maps, Memory, Region, SpaceFiles, limits};
use crate::output::{ModuleCopy, jit_files};

const VDSO: &[u8] = b"[vdso]";

pub struct Mappings {
    maps: Rc<Maps>,
    memory: Rc<Memory>,
    context: Rc<EngineContext>,
    /// The known executable mappings, by their ends. There may be more.
    known: BTreeMap<Address, ExecutableMapping>,
    /// The jitdump files that runtimes have announced by mapping them.
    jitdumps: Vec<Vec<u8>>,
    only_ranges: Option<OnlyRanges>,
    /// Why a module could not be copied, until [`Self::check_copies`] has reported it.
    failure: Cell<Option<io::Error>>,
}

pub struct ExecutableMapping {
    pub region: Region,
    /// The copy of its module, or `None` if it has no module. Unset until its code is first fetched.
    copy: OnceCell<Option<ModuleCopy>>,
}

impl ExecutableMapping {
    /// Its region and the copy of its module, if it has one that has begun to run.
    pub fn module(&self) -> Option<(&Region, &ModuleCopy)> {
        Some((&self.region, self.copy.get()?.as_ref()?))
    }
}

impl Mappings {
    pub fn new(files: &SpaceFiles, context: &Rc<EngineContext>) -> Self {
        Self {
            maps: Rc::clone(&files.maps),
            memory: Rc::clone(&files.memory),
            context: Rc::clone(context),
            known: BTreeMap::new(),
            jitdumps: Vec::new(),
            only_ranges: context.only.is_some().then(OnlyRanges::default),
            failure: Cell::new(None),
        }
    }

    /// All mappings as they are now, executable or not.
    pub fn read_all(&self, tid: Tid) -> io::Result<Vec<Region>> {
        self.maps.read_through(tid)
    }

    pub fn jitdumps(&self) -> &[Vec<u8>] {
        &self.jitdumps
    }

    pub fn only_ranges(&self) -> Option<&OnlyRanges> {
        self.only_ranges.as_ref()
    }

    /// The known executable mapping that holds `address`.
    pub fn at(&self, address: Address) -> Option<&ExecutableMapping> {
        self.at_or_after(address).filter(|mapping| mapping.region.range.contains(&address))
    }

    pub fn region_at(&self, address: Address) -> Option<&Region> {
        self.at(address).map(|mapping| &mapping.region)
    }

    /// Whether `address` is known to be in a mapped file, whose data lies near its code.
    pub fn is_in_file(&self, address: Address) -> bool {
        self.region_at(address).is_some_and(Region::is_file)
    }

    /// Whether `address` is in a module that has begun to run, and that no store can change.
    pub fn is_in_running_read_only_module(&self, address: Address) -> bool {
        self.at(address).is_some_and(|it| !it.region.writable && !it.region.shared && it.module().is_some())
    }

    /// Whether `address` is in memory that `/proc/PID/maps` lists under this name.
    pub fn is_in_mapping_named(&self, tid: Tid, address: Address, name: &[u8]) -> io::Result<bool> {
        if let Some(region) = self.region_at(address) {
            return Ok(region.path == name);
        }
        Ok(self.read_all(tid)?.iter().any(|region| region.range.contains(&address) && region.path == name))
    }

    /// Reads the list anew. A mapping that has not changed keeps its image.
    pub(super) fn reload(&mut self, tid: Tid) -> io::Result<()> {
        let mut before = std::mem::take(&mut self.known);
        for region in self.read_all(tid)?.into_iter().filter(|region| region.executable) {
            if jit_files::is_jitdump(&region.path) && !self.jitdumps.contains(&region.path) {
                self.jitdumps.push(region.path.clone());
            }
            let end = region.range.end;
            let unchanged = before.remove(&end).filter(|mapping| mapping.region == region);
            self.known.insert(end, unchanged.unwrap_or(ExecutableMapping { region, copy: OnceCell::new() }));
        }
        Ok(())
    }

    /// Forgets the mappings that overlap this range.
    pub(super) fn forget(&mut self, range: &Range<Address>) {
        while let Some(mapping) = self.at_or_after(range.start)
            && mapping.region.range.start < range.end
        {
            let end = mapping.region.range.end;
            self.known.remove(&end);
        }
    }

    /// Fails if a module could not be copied. Its code would be recorded under no name, or be missed by `--only`.
    pub(super) fn check_copies(&self) -> io::Result<()> {
        self.failure.take().map_or(Ok(()), Err)
    }

    /// Prepares a mapping whose code is about to run, unless that has been done. Returns whether it is of a module.
    pub(super) fn begin_running(&self, tid: Tid, mapping: &ExecutableMapping) -> bool {
        let region = &mapping.region;
        let prepare = || {
            let image = self.copy_module(tid, region).unwrap_or_else(|error| {
                let path = String::from_utf8_lossy(&region.path);
                let failure = anyhow::Error::new(error).context(format!("cannot copy {path}"));
                self.failure.set(Some(io::Error::other(limits::explain(&failure))));
                None
            });
            if let (Some(only), Some(only_ranges)) = (&self.context.only, &self.only_ranges) {
                let ranges = image.as_ref().map(|image| only.ranges(region, image.content()));
                only_ranges.replace(&region.range, ranges.unwrap_or_default());
            }
            image
        };
        mapping.copy.get_or_init(prepare).is_some()
    }

    /// Looks for two bytes that make a `syscall`, in code that no store can change. The small vDSO is tried first.
    pub(super) fn find_syscall_instruction(&self, tid: Tid) -> io::Result<Address> {
        let mut regions = self.read_all(tid)?;
        regions.retain(|region| region.executable && !region.writable && !region.shared);
        regions.sort_by_key(|region| region.path != VDSO);
        let pages = regions
            .iter()
            .flat_map(|region| (region.range.start.0..region.range.end.0).step_by(PAGE_SIZE as usize));
        let found = pages.map(Address).find_map(|page| {
            let bytes: [u8; PAGE_SIZE as usize] = self.memory.read_array(page).ok()?;
            Some(page.plus(bytes.windows(2).position(|pair| pair == SYSCALL_BYTES)? as u64))
        });
        found.ok_or_else(|| io::Error::other("it has no syscall instruction to borrow"))
    }

    fn at_or_after(&self, address: Address) -> Option<&ExecutableMapping> {
        self.known.range(address.plus(1)..).next().map(|(_, mapping)| mapping)
    }

    /// Copies the ELF file behind a mapping into the recording, if there is one.
    fn copy_module(&self, tid: Tid, region: &Region) -> io::Result<Option<ModuleCopy>> {
        let output = &self.context.output;
        if region.path == VDSO {
            let mut bytes = vec![0; region.length() as usize];
            self.memory.read(region.range.start, &mut bytes)?;
            return Ok(output.copy(bytes.as_slice()).map(ModuleCopy));
        }
        let Some(file) = region.try_open(tid)? else { return Ok(None) };
        let mut magic = [0; 4];
        let is_elf = file.read_at(&mut magic, 0)? == magic.len() && magic == object::elf::ELFMAG;
        Ok(if is_elf { output.copy_file(file).map(ModuleCopy) } else { None })
    }
}

pub fn page_of(address: Address) -> Address {
    Address(address.0 & !(PAGE_SIZE - 1))
}
