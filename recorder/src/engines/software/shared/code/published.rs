//! What the recording says about an address space's code, so that only changes are written.
//!
//! A module's code is recorded as a reference to the copy of its file. Generated code, and bytes that differ from the
//! file, are recorded as they are, when they are first fetched.
//!
//! The code of an address space has numbered *generations*. Bytes at an address that never had any belong to every
//! generation, since nothing can have run there before. Only replacing bytes makes a new generation. That keeps
//! generations few, and each costs a PSB+ in every thread that runs its code.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use ptrec_raw::{Address, CodeRecord, CodeSource, Generation, ImageId, Record, SpaceId};
use ptrec_x86::PAGE_SIZE;

use super::mappings::page_of;
use super::range_map::RangeMap;
use crate::linux::Region;
use crate::output::{ModuleCopy, Output};

pub struct PublishedCode {
    space: SpaceId,
    latest: Generation,
    modules: RangeMap<PublishedModule>,
    /// The pages with bytes that were written to the recording on their own.
    own: BTreeMap<Address, OwnBytes>,
    output: Arc<Output>,
    has_generated_code: bool,
}

#[derive(Clone, Copy)]
struct PublishedModule {
    generation: Generation,
    image: ImageId,
    /// What is added to an offset in the image to give an address.
    bias: u64,
}

struct OwnBytes {
    /// The generation of the last replacement on this page.
    generation: Generation,
    bytes: Box<[Option<u8>]>,
}

impl OwnBytes {
    fn none(generation: Generation) -> Self {
        Self { generation, bytes: vec![None; PAGE_SIZE as usize].into() }
    }
}

/// What a page shows where it has no bytes of its own.
#[derive(Clone, Copy)]
struct ModulePage<'a> {
    generation: Generation,
    /// These are fewer than a page where the file ends, or cannot be read.
    bytes: &'a [u8],
}

impl PublishedCode {
    pub fn new(space: SpaceId, output: Arc<Output>) -> Self {
        let (modules, own) = Default::default();
        Self { space, latest: Generation(0), modules, own, output, has_generated_code: false }
    }

    pub fn has_generated_code(&self) -> bool {
        self.has_generated_code
    }

    /// Records the module's page at `start`, and compares it with `bytes`, which memory holds there.
    ///
    /// If the recording now shows exactly those as the module's own, this returns the first generation that does. The
    /// page's instructions then need no [`Self::publish`], and none is a uprobe. That holds until a call adds any part of
    /// the page to `replaced`.
    pub fn publish_page(
        &mut self,
        (region, module): (&Region, &ModuleCopy),
        start: Address,
        bytes: &[u8; PAGE_SIZE as usize],
        replaced: &mut Vec<Range<Address>>,
    ) -> Option<Generation> {
        let generation = self.publish_module(region, module, start, replaced);
        let is_own = *module.keep_page(region.offset_of(start)) == *bytes;
        (is_own && !self.own.contains_key(&start)).then_some(generation)
    }

    /// Records `bytes`, which lie in one page, unless the recording shows them already.
    /// Returns the first generation that is sure to show them, and adds what they replace to `replaced`.
    pub fn publish(
        &mut self,
        module: Option<(&Region, &ModuleCopy)>,
        address: Address,
        bytes: &[u8],
        replaced: &mut Vec<Range<Address>>,
    ) -> Generation {
        let start = page_of(address);
        if let Some((region, module)) = module {
            let generation = self.publish_module(region, module, start, replaced);
            let beneath = ModulePage { generation, bytes: &module.keep_page(region.offset_of(start)) };
            return self.publish_bytes(Some(beneath), address, bytes, replaced);
        }
        // Generated code may have taken a module's page.
        if self.modules.at(start).is_some() {
            self.latest.0 += 1;
            self.modules.remove(start..start.plus(PAGE_SIZE));
            self.own.insert(start, OwnBytes::none(self.latest));
            replaced.push(start..start.plus(PAGE_SIZE));
        }
        self.publish_bytes(None, address, bytes, replaced)
    }

    /// Records the bytes from the first to the last one that differs from what their page shows.
    fn publish_bytes(
        &mut self,
        module: Option<ModulePage>,
        address: Address,
        bytes: &[u8],
        replaced: &mut Vec<Range<Address>>,
    ) -> Generation {
        let base = (address.0 % PAGE_SIZE) as usize;
        let own = self.own.get(&page_of(address));
        let beneath = module.and_then(|it| it.bytes.get(base..)).unwrap_or_default();
        let mut generation =
            own.map(|it| it.generation).or(module.map(|it| it.generation)).unwrap_or_default();
        // Nearly all code is a module's own, which one comparison shows.
        if own.is_none() && beneath.starts_with(bytes) {
            return generation;
        }
        let shown =
            |index: usize| own.and_then(|own| own.bytes[base + index]).or(beneath.get(index).copied());
        let mut missing = (0..bytes.len()).filter(|&index| shown(index) != Some(bytes[index]));
        let Some(first) = missing.next() else { return generation };
        let missing = first..missing.next_back().unwrap_or(first) + 1;

        let is_patch = module.is_some();
        let overwrites = missing.clone().any(|index| shown(index).is_some_and(|old| old != bytes[index]));
        let (address, bytes) = (address.plus(first as u64), &bytes[missing]);
        if is_patch || overwrites {
            self.latest.0 += 1;
            generation = self.latest;
            replaced.push(address..address.plus(bytes.len() as u64));
        }
        let own = self.own.entry(page_of(address)).or_insert_with(|| OwnBytes::none(generation));
        own.generation = generation;
        for (known, new) in own.bytes[base + first..].iter_mut().zip(bytes) {
            *known = Some(*new);
        }
        self.has_generated_code |= !is_patch;
        let source =
            if is_patch { CodeSource::Patch(bytes.to_vec()) } else { CodeSource::Generated(bytes.to_vec()) };
        self.record(generation, address, source);
        generation
    }

    /// Records the part of a module's mapping around `page` that the recording does not show yet. Returns the
    /// generation from which the module is beneath that page.
    fn publish_module(
        &mut self,
        region: &Region,
        module: &ModuleCopy,
        page: Address,
        replaced: &mut Vec<Range<Address>>,
    ) -> Generation {
        let (image, bias) = (module.id(), region.range.start.0.wrapping_sub(region.offset));
        let is_same = |(_, it): &(Range<Address>, &PublishedModule)| (it.image, it.bias) == (image, bias);
        if let Some((_, shown)) = self.modules.at(page).filter(is_same) {
            return shown.generation;
        }
        let before = self.modules.overlapping(region.range.start..page).rfind(is_same);
        let after = self.modules.overlapping(page..region.range.end).find(is_same);
        let start = before.map_or(region.range.start, |(range, _)| range.end);
        let range = start..after.map_or(region.range.end, |(range, _)| range.start);

        let own_pages: Vec<Address> = self.own.range(range.clone()).map(|(page, _)| *page).collect();
        let mut generation = Generation(0);
        if !own_pages.is_empty() || self.modules.overlapping(range.clone()).next().is_some() {
            self.latest.0 += 1;
            generation = self.latest;
            replaced.push(range.clone());
        }
        for page in own_pages {
            self.own.remove(&page);
        }
        let offset = region.offset_of(start);
        let length = (range.end.0 - start.0).min(module.length().saturating_sub(offset));
        self.modules.insert(range, PublishedModule { generation, image, bias });
        let path = region.path.strip_suffix(b" (deleted)").unwrap_or(&region.path).to_vec();
        self.record(generation, start, CodeSource::Image { image, offset, length, path });
        generation
    }

    fn record(&self, generation: Generation, address: Address, source: CodeSource) {
        self.output.record(Record::Code(CodeRecord { space: self.space, generation, address, source }));
    }
}
