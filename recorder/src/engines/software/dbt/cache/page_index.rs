//! Which fragments have code on which of the program's pages, so that a change of memory finds them.

use std::collections::BTreeSet;
use std::ops::Range;

use ptrec_raw::Address;
use rustc_hash::FxHashMap;

use crate::engines::software::dbt::pack::FragmentId;
use crate::engines::software::dbt::translate::InstructionList;
use crate::engines::software::shared::code::page_of;

#[derive(Default)]
pub struct PageIndex {
    fragments: FxHashMap<Address, Vec<FragmentId>>,
    /// The same pages, in order.
    pages: BTreeSet<Address>,
}

impl PageIndex {
    pub fn add(&mut self, id: FragmentId, list: &InstructionList) {
        let mut previous = None;
        for listed in &list.instructions {
            for page in [listed.address(), Address(listed.end().0.wrapping_sub(1))].map(page_of) {
                // Most instructions are on the page of the one before, and need no lookup.
                if previous.replace(page) != Some(page) {
                    self.add_to_page(id, page);
                }
            }
        }
    }

    /// The live fragments on the pages of this range. The others are forgotten.
    pub fn near(&mut self, range: &Range<Address>, is_live: impl Fn(FragmentId) -> bool) -> Vec<FragmentId> {
        let (mut live, mut emptied) = (Vec::new(), Vec::new());
        for &page in self.pages.range(page_of(range.start)..range.end) {
            let ids = self.fragments.entry(page).or_default();
            ids.retain(|&id| is_live(id));
            live.extend_from_slice(ids);
            emptied.extend(ids.is_empty().then_some(page));
        }
        for page in emptied {
            self.pages.remove(&page);
            self.fragments.remove(&page);
        }
        live
    }

    fn add_to_page(&mut self, id: FragmentId, page: Address) {
        let ids = self.fragments.entry(page).or_insert_with(|| {
            self.pages.insert(page);
            Vec::with_capacity(16)
        });
        if ids.last() != Some(&id) {
            ids.push(id);
        }
    }
}
