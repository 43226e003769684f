//! Reads an address space's executable memory, and notices when its mappings change.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::sync::Arc;

use ptrec_raw::{Address, Generation, SpaceId, Tid};

use super::code_book::CodeBook;
use super::instruction::{Decoded, Flow, LONGEST};
use super::protection_keys::ProtectionKeys;
use super::uprobes;
use super::wanted::Wanted;
use crate::linux::{Maps, Memory, PAGE, Region, SpaceFiles};
use crate::only::Only;
use crate::output::{Image, Output};

const VDSO: &[u8] = b"[vdso]";

type PageBytes = Rc<[u8; PAGE as usize]>;

/// How far the bytes at an address can be relied on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stability {
    /// Only a syscall that we see can change them.
    Fixed,
    /// A store can change them.
    Writable,
    /// Even a push can change them.
    OnStack,
    /// A store can change them, and the thread cannot read them to find out.
    Unreadable,
}

pub struct Code {
    pub memory: Rc<Memory>,
    pub keys: ProtectionKeys,
    /// The jitdump files that runtimes have announced by mapping them.
    pub jitdumps: Vec<Vec<u8>>,
    pub only: Option<(Rc<Only>, Wanted)>,
    maps: Rc<Maps>,
    /// Why a module could not be copied, until [`Self::look_again`] has reported it.
    failure: Cell<Option<io::Error>>,
    /// Executable mappings by their ends. A missing one may only be unknown.
    mappings: BTreeMap<Address, Mapping>,
    fixed_pages: BTreeMap<Address, PageBytes>,
    /// The page that was last fetched from.
    recent: Option<(Address, PageBytes, Stability)>,
    /// Other pages, as they were at some moment since [`Self::look_again`].
    glimpsed_pages: BTreeMap<Address, PageBytes>,
    book: CodeBook,
    outdated: Vec<Range<Address>>,
    syscall_instruction: Option<Address>,
    output: Arc<Output>,
}

struct Mapping {
    region: Region,
    image: OnceCell<Option<Arc<Image>>>,
}

impl Code {
    pub fn new(files: &SpaceFiles, space: SpaceId, output: &Arc<Output>, only: Option<Rc<Only>>) -> Self {
        Self {
            only: only.map(|only| (only, Wanted::default())),
            memory: Rc::clone(&files.memory),
            keys: ProtectionKeys::default(),
            jitdumps: Vec::new(),
            maps: Rc::clone(&files.maps),
            failure: Cell::new(None),
            mappings: BTreeMap::new(),
            fixed_pages: BTreeMap::new(),
            recent: None,
            glimpsed_pages: BTreeMap::new(),
            book: CodeBook::new(space, Arc::clone(output)),
            outdated: Vec::new(),
            syscall_instruction: None,
            output: Arc::clone(output),
        }
    }

    /// All mappings, as they are now.
    pub fn maps(&self, tid: Tid) -> io::Result<Vec<Region>> {
        self.maps.read_through(tid)
    }

    /// Prepares to fetch from `address` on, with what may have changed read anew.
    pub fn look_again(&mut self, tid: Tid, address: Address) -> io::Result<()> {
        if let Some(failure) = self.failure.take() {
            return Err(failure);
        }
        self.glimpsed_pages.clear();
        self.recent = None;
        if self.mapping(address).is_none() || self.mapping(address.plus(LONGEST as u64 - 1)).is_none() {
            let mut known = std::mem::take(&mut self.mappings);
            for region in self.maps(tid)?.into_iter().filter(|region| region.executable) {
                if crate::jit_files::is_jitdump(&region.path) && !self.jitdumps.contains(&region.path) {
                    self.jitdumps.push(region.path.clone());
                }
                let same = known.remove(&region.range.end).filter(|mapping| mapping.region == region);
                self.mappings
                    .insert(region.range.end, same.unwrap_or(Mapping { region, image: OnceCell::new() }));
            }
        }
        Ok(())
    }

    /// Makes the next fetch from `address` read memory, whatever its stability.
    pub fn distrust(&mut self, address: Address) {
        self.fixed_pages.remove(&page_of(address));
        self.recent = None;
    }

    /// The instruction at `address`, if it is valid and in memory that is known to be executable.
    /// Where memory shows a uprobe, it is the instruction beneath.
    pub fn fetch(&mut self, tid: Tid, address: Address) -> Option<(Decoded, Stability)> {
        let (found, stability) = self.fetch_as_is(tid, address)?;
        let may_be_probe = matches!(found.flow, Flow::Trap | Flow::Call(_)) && stability == Stability::Fixed;
        let beneath = if may_be_probe { self.beneath_probe(tid, &found) } else { None };
        Some((beneath.unwrap_or(found), stability))
    }

    fn beneath_probe(&self, tid: Tid, found: &Decoded) -> Option<Decoded> {
        let address = found.address();
        let Mapping { region, image } = self.mapping(address)?;
        let offset = region.offset + (address.0 - region.range.start.0);
        let in_file = image.get()?.as_ref()?.content.get(usize::try_from(offset).ok()?..)?;
        let (page, in_memory) = self.recent.as_ref().map(|(page, bytes, _)| (*page, bytes))?;
        let in_memory = in_memory.get(address.0.checked_sub(page.0).unwrap_or(PAGE) as usize..)?;
        let is_trampoline =
            |target| self.is_in_mapping_named(tid, target, uprobes::TRAMPOLINE).unwrap_or(false);
        uprobes::beneath(found, in_memory, in_file, is_trampoline)
    }

    /// Whether `address` is in executable memory that `/proc/PID/maps` lists under this name.
    pub fn is_in_mapping_named(&self, tid: Tid, address: Address, name: &[u8]) -> io::Result<bool> {
        if let Some(mapping) = self.mapping(address) {
            return Ok(mapping.region.path == name);
        }
        Ok(self.maps(tid)?.iter().any(|region| region.range.contains(&address) && region.path == name))
    }

    /// The instruction that memory holds at `address`, be it a probe or not.
    pub fn fetch_as_is(&mut self, tid: Tid, address: Address) -> Option<(Decoded, Stability)> {
        let (page, stability) = self.page(tid, address)?;
        let rest = &page[(address.0 % PAGE) as usize..];
        if let Some(decoded) = Decoded::new(address, rest) {
            return Some((decoded, stability));
        }
        let mut joined = (rest.len() < LONGEST).then(|| rest.to_vec())?;
        let (next, next_stability) = self.page(tid, page_of(address).plus(PAGE))?;
        joined.extend(&next[..LONGEST]);
        Some((Decoded::new(address, &joined)?, stability.max(next_stability)))
    }

    /// Whether `address` is known to be in a module, whose data lies near its code.
    pub fn is_in_file(&self, address: Address) -> bool {
        self.mapping(address).is_some_and(|mapping| mapping.region.is_file())
    }

    /// Whether `address` is in a module that has begun to run, and that no store can change.
    pub fn is_settled(&self, address: Address) -> bool {
        let is_settled = |Mapping { region, image }: &Mapping| {
            !region.writable && !region.shared && image.get().is_some_and(Option::is_some)
        };
        self.mapping(address).is_some_and(is_settled)
    }

    /// The length of the executable mapping that is known at `address`, or 0.
    pub fn length_of_mapping(&self, address: Address) -> u64 {
        self.mapping(address).map_or(0, |mapping| mapping.region.length())
    }

    /// Makes sure that the recording has these fetched bytes, and returns the first generation that is sure to show them.
    pub fn publish(&mut self, mut address: Address, mut bytes: &[u8]) -> Generation {
        let mut generation = Generation(0);
        while !bytes.is_empty() {
            let (here, rest) = bytes.split_at(bytes.len().min((PAGE - address.0 % PAGE) as usize));
            let mapping = self.mappings.range(address.plus(1)..).next().map(|(_, mapping)| mapping);
            let module = mapping.and_then(|mapping| Some((&mapping.region, mapping.image.get()?.as_ref()?)));
            generation = generation.max(self.book.publish(module, address, here, &mut self.outdated));
            (address, bytes) = (address.plus(here.len() as u64), rest);
        }
        generation
    }

    /// A syscall may have changed the mappings or the content of this range.
    pub fn forget(&mut self, range: Range<Address>) {
        let range = page_of(range.start)..page_of(Address(range.end.0.saturating_add(PAGE - 1)));
        if range.is_empty() {
            return;
        }
        while let Some((&end, _)) = self
            .mappings
            .range(range.start.plus(1)..)
            .next()
            .filter(|(_, m)| m.region.range.start < range.end)
        {
            self.mappings.remove(&end);
        }
        while let Some((&page, _)) = self.fixed_pages.range(range.clone()).next() {
            self.fixed_pages.remove(&page);
        }
        self.syscall_instruction.take_if(|address| range.contains(address));
        self.recent = None;
        self.outdated.push(range);
    }

    /// The ranges whose translations no longer hold.
    pub fn take_outdated(&mut self) -> Vec<Range<Address>> {
        std::mem::take(&mut self.outdated)
    }

    pub fn has_generated_code(&self) -> bool {
        self.book.has_generated_code
    }

    /// The address of two executable bytes that make a `syscall`.
    pub fn syscall_instruction(&mut self, tid: Tid) -> io::Result<Address> {
        if self.syscall_instruction.is_none() {
            let mut regions = self.maps(tid)?;
            regions.retain(|region| region.executable && !region.writable && !region.shared);
            regions.sort_by_key(|region| region.path != VDSO);
            let pages = regions
                .iter()
                .flat_map(|region| (region.range.start.0..region.range.end.0).step_by(PAGE as usize));
            self.syscall_instruction = pages.map(Address).find_map(|page| {
                let bytes: [u8; PAGE as usize] = self.memory.read_array(page).ok()?;
                Some(page.plus(bytes.windows(2).position(|pair| pair == [0x0f, 0x05])? as u64))
            });
        }
        self.syscall_instruction.ok_or_else(|| io::Error::other("it has no syscall instruction to borrow"))
    }

    fn mapping(&self, address: Address) -> Option<&Mapping> {
        let (_, mapping) = self.mappings.range(address.plus(1)..).next()?;
        mapping.region.range.contains(&address).then_some(mapping)
    }

    fn page(&mut self, tid: Tid, address: Address) -> Option<(&[u8], Stability)> {
        if self.recent.as_ref().is_none_or(|(page, ..)| *page != page_of(address)) {
            self.recent =
                self.load_page(tid, address).map(|(bytes, stability)| (page_of(address), bytes, stability));
        }
        self.recent.as_ref().map(|(_, bytes, stability)| (bytes.as_slice(), *stability))
    }

    fn load_page(&mut self, tid: Tid, address: Address) -> Option<(PageBytes, Stability)> {
        let Mapping { region, image } = self.mapping(address)?;
        let is_module = image.get_or_init(|| self.begin_mapping(tid, region)).is_some();
        // A private mapping shows what others write to its file, which is how some runtimes generate code.
        let follows_file = region.is_file() && (!is_module || region.path.starts_with(b"/memfd:"));
        let stability = match region {
            _ if !region.writable && !region.shared && !follows_file => Stability::Fixed,
            Region { readable: false, writable: false, .. } => Stability::Unreadable,
            _ if region.path == b"[stack]" => Stability::OnStack,
            _ => Stability::Writable,
        };
        let pages =
            if stability == Stability::Fixed { &mut self.fixed_pages } else { &mut self.glimpsed_pages };
        let page = match pages.entry(page_of(address)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let bytes = Rc::new(self.memory.read_array(*new.key()).ok()?);
                new.insert(bytes)
            }
        };
        Some((Rc::clone(page), stability))
    }

    fn begin_mapping(&self, tid: Tid, region: &Region) -> Option<Arc<Image>> {
        let image = self.copy_module(tid, region).unwrap_or_else(|error| {
            let path = String::from_utf8_lossy(&region.path);
            let failure = anyhow::Error::new(error).context(format!("cannot copy {path}"));
            // Its code would be recorded under no name, or be missed by `--only`.
            self.failure.set(Some(io::Error::other(crate::linux::limits::explain(&failure))));
            None
        });
        if let Some((only, wanted)) = &self.only {
            wanted.replace(
                &region.range,
                image.iter().flat_map(|image| only.ranges(region, &image.content)).collect(),
            );
        }
        image
    }

    /// Copies the ELF file behind a mapping into the recording, if there is one.
    fn copy_module(&self, tid: Tid, region: &Region) -> io::Result<Option<Arc<Image>>> {
        if region.path == VDSO {
            let mut bytes = vec![0; region.length() as usize];
            self.memory.read(region.range.start, &mut bytes)?;
            return Ok(self.output.copy(bytes.as_slice()));
        }
        let Some(file) = region.try_open(tid)? else { return Ok(None) };
        let mut magic = [0; 4];
        let is_elf = file.read_at(&mut magic, 0)? == magic.len() && magic == object::elf::ELFMAG;
        Ok(if is_elf { self.output.copy_file(file) } else { None })
    }
}

pub fn page_of(address: Address) -> Address {
    Address(address.0 & !(PAGE - 1))
}
