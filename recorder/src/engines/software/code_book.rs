//! What the recording says about an address space's code, so that only news is written.
//!
//! Bytes at an address that never had any belong to every generation. Only replacing bytes makes a new generation.

use std::ops::Range;
use std::sync::Arc;

use ptrec_raw::{Address, CodeSource, Generation, Record, SpaceId};
use rustc_hash::FxHashMap;

use super::code::page_of;
use crate::linux::{PAGE, Region};
use crate::output::{Image, Output};

pub struct CodeBook {
    space: SpaceId,
    latest: Generation,
    pages: FxHashMap<Address, Page>,
    output: Arc<Output>,
    pub has_generated_code: bool,
}

#[derive(Default)]
struct Page {
    /// The generation of the last replacement on this page.
    generation: Generation,
    /// The image beneath, and this page's offset in it.
    module: Option<(Arc<Image>, u64)>,
    /// Bytes that were written to the recording on their own.
    own: Option<Box<[Option<u8>]>>,
}

impl Page {
    fn byte(&self, index: usize) -> Option<u8> {
        let in_module =
            || self.module.as_ref().and_then(|(image, offset)| image.content.get(*offset as usize + index));
        self.own.as_ref().and_then(|own| own[index]).or_else(|| in_module().copied())
    }

    fn shows(&self, image: &Image, offset: u64) -> bool {
        self.module.as_ref().is_some_and(|(ours, our_offset)| (ours.id, *our_offset) == (image.id, offset))
    }
}

impl CodeBook {
    pub fn new(space: SpaceId, output: Arc<Output>) -> Self {
        Self { space, latest: Generation(0), pages: FxHashMap::default(), output, has_generated_code: false }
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
            None if self.pages.get(&start).is_some_and(|page| page.module.is_some()) => {
                self.latest.0 += 1;
                self.pages.insert(start, Page { generation: self.latest, ..Page::default() });
                replaced.push(start..start.plus(PAGE));
            }
            None => {}
        }
        let (page, base) = (self.pages.entry(start).or_default(), (address.0 - start.0) as usize);
        let in_module =
            page.module.as_ref().and_then(|(image, offset)| image.content.get(*offset as usize + base..));
        if page.own.is_none() && in_module.is_some_and(|known| known.starts_with(bytes)) {
            return page.generation;
        }
        let mut news = (0..bytes.len()).filter(|&index| page.byte(base + index) != Some(bytes[index]));
        let Some(first) = news.next() else { return page.generation };
        let news = first..news.next_back().unwrap_or(first) + 1;
        let (address, bytes) = (address.plus(first as u64), &bytes[news.clone()]);
        let indices = base + news.start..base + news.end;
        if page.module.is_some()
            || indices.clone().zip(bytes).any(|(index, new)| page.byte(index).is_some_and(|old| old != *new))
        {
            self.latest.0 += 1;
            page.generation = self.latest;
            replaced.push(address..address.plus(bytes.len() as u64));
        }
        let own = page.own.get_or_insert_with(|| vec![None; PAGE as usize].into());
        own[indices].iter_mut().zip(bytes).for_each(|(known, new)| *known = Some(*new));
        self.has_generated_code |= page.module.is_none();
        let source =
            if page.module.is_some() { CodeSource::Patch } else { CodeSource::Generated }(bytes.to_vec());
        self.output.record(Record::Code(ptrec_raw::Code {
            space: self.space,
            generation: page.generation,
            address,
            source,
        }));
        page.generation
    }

    /// Records the part of a module's mapping around `page` that the recording does not show yet.
    fn publish_module(
        &mut self,
        region: &Region,
        image: &Arc<Image>,
        page: Address,
        replaced: &mut Vec<Range<Address>>,
    ) {
        let offset_of = |page: u64| region.offset + (page - region.range.start.0);
        let is_new = |page: &u64| {
            !self.pages.get(&Address(*page)).is_some_and(|known| known.shows(image, offset_of(*page)))
        };
        let pages = |range: Range<u64>| (range.start / PAGE..range.end / PAGE).map(|number| number * PAGE);
        let Some(last) = pages(page.0..region.range.end.0).take_while(is_new).last() else { return };
        let first = pages(region.range.start.0..page.0).rev().take_while(is_new).last().unwrap_or(page.0);
        let range = first..last + PAGE;

        let mut generation = Generation(0);
        if pages(range.clone()).any(|page| self.pages.contains_key(&Address(page))) {
            self.latest.0 += 1;
            generation = self.latest;
            replaced.push(Address(range.start)..Address(range.end));
        }
        for page in pages(range.clone()) {
            self.pages.insert(
                Address(page),
                Page { generation, module: Some((Arc::clone(image), offset_of(page))), own: None },
            );
        }
        let offset = offset_of(first);
        let length = (range.end - first).min((image.content.len() as u64).saturating_sub(offset));
        let path = region.path.strip_suffix(b" (deleted)").unwrap_or(&region.path).to_vec();
        let source = CodeSource::Image { image: image.id, offset, length, path };
        self.output.record(Record::Code(ptrec_raw::Code {
            space: self.space,
            generation,
            address: Address(first),
            source,
        }));
    }
}
