//! What the recording says about an address space's code, so that only changes are written.
//!
//! A module's code is recorded as a reference to the copy of its file. Generated code, and bytes that differ from the
//! file, are recorded as they are, when they are first fetched.
//!
//! The code of an address space has numbered *generations*. Bytes at an address that never had any belong to every
//! generation, since nothing can have run there before. Only replacing bytes makes a new generation. That keeps
//! generations few, and each costs a PSB+ in every thread that runs its code.

use std::ops::Range;
use std::sync::Arc;

use ptrec_raw::{Address, CodeRecord, CodeSource, Generation, Record, SpaceId};
use ptrec_x86::PAGE_SIZE;
use rustc_hash::FxHashMap;

use super::mappings::page_of;
use crate::linux::Region;
use crate::output::{Image, Output};

pub struct PublishedCode {
    space: SpaceId,
    latest: Generation,
    pages: FxHashMap<Address, PublishedPage>,
    output: Arc<Output>,
    has_generated_code: bool,
}

#[derive(Default)]
struct PublishedPage {
    /// The generation of the last replacement on this page.
    generation: Generation,
    /// The image beneath, and this page's offset in it.
    module: Option<(Arc<Image>, u64)>,
    /// Bytes that were written to the recording on their own.
    own: Option<Box<[Option<u8>]>>,
}

impl PublishedPage {
    /// The module's bytes from this index in the page on.
    fn module_bytes(&self, index: usize) -> Option<&[u8]> {
        let (image, offset) = self.module.as_ref()?;
        image.content.get(*offset as usize + index..)
    }

    fn byte(&self, index: usize) -> Option<u8> {
        let own = self.own.as_ref().and_then(|own| own[index]);
        own.or_else(|| self.module_bytes(index)?.first().copied())
    }

    fn shows(&self, image: &Image, offset: u64) -> bool {
        self.module.as_ref().is_some_and(|(ours, our_offset)| ours.id == image.id && *our_offset == offset)
    }

    /// The part of `bytes` from the first to the last one that the page does not show. They begin at index `base`.
    fn missing_part(&self, base: usize, bytes: &[u8]) -> Option<Range<usize>> {
        // Nearly all code is a module's own, which one comparison shows.
        if self.own.is_none() && self.module_bytes(base).is_some_and(|known| known.starts_with(bytes)) {
            return None;
        }
        let mut missing = (0..bytes.len()).filter(|&index| self.byte(base + index) != Some(bytes[index]));
        let first = missing.next()?;
        Some(first..missing.next_back().unwrap_or(first) + 1)
    }
}

impl PublishedCode {
    pub fn new(space: SpaceId, output: Arc<Output>) -> Self {
        Self { space, latest: Generation(0), pages: FxHashMap::default(), output, has_generated_code: false }
    }

    pub fn has_generated_code(&self) -> bool {
        self.has_generated_code
    }

    /// Records `bytes`, which lie in one page, unless the recording shows them already.
    /// Returns the first generation that is sure to show them, and adds what they replace to `replaced`.
    pub fn publish(
        &mut self,
        module: Option<(&Region, &Arc<Image>)>,
        address: Address,
        bytes: &[u8],
        replaced: &mut Vec<Range<Address>>,
    ) -> Generation {
        let start = page_of(address);
        match module {
            Some((region, image)) => self.publish_module(region, image, start, replaced),
            // Generated code has taken a module's page.
            None if self.pages.get(&start).is_some_and(|page| page.module.is_some()) => {
                self.latest.0 += 1;
                self.pages
                    .insert(start, PublishedPage { generation: self.latest, ..PublishedPage::default() });
                replaced.push(start..start.plus(PAGE_SIZE));
            }
            None => {}
        }
        self.publish_bytes(address, bytes, replaced)
    }

    /// Records those of the bytes that differ from what their page shows.
    fn publish_bytes(
        &mut self,
        address: Address,
        bytes: &[u8],
        replaced: &mut Vec<Range<Address>>,
    ) -> Generation {
        let page = self.pages.entry(page_of(address)).or_default();
        let base = (address.0 % PAGE_SIZE) as usize;
        let Some(missing) = page.missing_part(base, bytes) else { return page.generation };
        let address = address.plus(missing.start as u64);
        let indices = base + missing.start..base + missing.end;
        let bytes = &bytes[missing];

        let is_patch = page.module.is_some();
        let overwrites = |(index, new): (usize, &u8)| page.byte(index).is_some_and(|old| old != *new);
        if is_patch || indices.clone().zip(bytes).any(overwrites) {
            self.latest.0 += 1;
            page.generation = self.latest;
            replaced.push(address..address.plus(bytes.len() as u64));
        }
        let own = page.own.get_or_insert_with(|| vec![None; PAGE_SIZE as usize].into());
        for (known, new) in own[indices].iter_mut().zip(bytes) {
            *known = Some(*new);
        }
        self.has_generated_code |= !is_patch;
        let generation = page.generation;
        let source =
            if is_patch { CodeSource::Patch(bytes.to_vec()) } else { CodeSource::Generated(bytes.to_vec()) };
        self.record(generation, address, source);
        generation
    }

    /// Records the part of a module's mapping around `page` that the recording does not show yet.
    fn publish_module(
        &mut self,
        region: &Region,
        image: &Arc<Image>,
        page: Address,
        replaced: &mut Vec<Range<Address>>,
    ) {
        let offset_of = |page: Address| region.offset + (page.0 - region.range.start.0);
        let is_new =
            |page: &Address| !self.pages.get(page).is_some_and(|it| it.shows(image, offset_of(*page)));
        let Some(last) = pages_in(page..region.range.end).take_while(is_new).last() else { return };
        let first = pages_in(region.range.start..page).rev().take_while(is_new).last().unwrap_or(page);
        let range = first..last.plus(PAGE_SIZE);

        let mut generation = Generation(0);
        if pages_in(range.clone()).any(|page| self.pages.contains_key(&page)) {
            self.latest.0 += 1;
            generation = self.latest;
            replaced.push(range.clone());
        }
        for page in pages_in(range.clone()) {
            let module = Some((Arc::clone(image), offset_of(page)));
            self.pages.insert(page, PublishedPage { generation, module, own: None });
        }
        let offset = offset_of(first);
        let length = (range.end.0 - first.0).min((image.content.len() as u64).saturating_sub(offset));
        let path = region.path.strip_suffix(b" (deleted)").unwrap_or(&region.path).to_vec();
        self.record(generation, first, CodeSource::Image { image: image.id, offset, length, path });
    }

    fn record(&self, generation: Generation, address: Address, source: CodeSource) {
        self.output.record(Record::Code(CodeRecord { space: self.space, generation, address, source }));
    }
}

fn pages_in(range: Range<Address>) -> impl DoubleEndedIterator<Item = Address> {
    (range.start.0 / PAGE_SIZE..range.end.0 / PAGE_SIZE).map(|number| Address(number * PAGE_SIZE))
}
