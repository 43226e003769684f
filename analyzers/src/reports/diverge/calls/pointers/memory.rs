//! What a call has stored, so that a pointer or a counter is still known after it was spilled.
//!
//! The size is bounded. What does not fit counts as data, which can only make calls differ.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::value::{Input, Value};

const CELL_BYTES: u64 = 4;
const CELLS_IN_PAGE: u64 = 1024;
/// These cover 128 MiB of stores, and take a quarter of that.
const MOST_PAGES: usize = 1 << 15;
const MOST_VALUES: usize = 1 << 17;
/// A full table keeps the values that lie this near to the top of the stack. They fill at most half of it.
const SPILL_REACH: u64 = MOST_VALUES as u64 * CELL_BYTES / 4;

/// The state of four aligned bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cell {
    Unwritten,
    Data,
    /// They hold a known value of four bytes.
    Short,
    /// They are the lower or the upper half of a known value of eight.
    Lower,
    Upper,
}

#[derive(Default)]
pub struct Memory {
    pages: FxHashMap<u64, Box<[Cell; CELLS_IN_PAGE as usize]>>,
    /// By address. An entry holds only while its cells say so.
    values: FxHashMap<u64, Value>,
    /// Whether a store found no room, so that any page may have been written.
    is_full: bool,
    /// The address of the latest access to the stack.
    pub stack: u64,
}

fn cells_of(address: u64, size: u64) -> Range<u64> {
    address / CELL_BYTES..address.saturating_add(size).div_ceil(CELL_BYTES)
}

impl Memory {
    fn cell(&self, cell: u64) -> Cell {
        match self.pages.get(&(cell / CELLS_IN_PAGE)) {
            Some(page) => page[(cell % CELLS_IN_PAGE) as usize],
            None if self.is_full => Cell::Data,
            None => Cell::Unwritten,
        }
    }

    fn fill(&mut self, mut cells: Range<u64>, state: Cell) {
        if cells.end - cells.start > MOST_PAGES as u64 * CELLS_IN_PAGE {
            *self = Self { is_full: true, ..Self::default() };
            return;
        }
        while !cells.is_empty() {
            let (page, start) = (cells.start / CELLS_IN_PAGE, cells.start % CELLS_IN_PAGE);
            let count = (cells.end - cells.start).min(CELLS_IN_PAGE - start);
            if self.pages.len() < MOST_PAGES || self.pages.contains_key(&page) {
                let unknown = if self.is_full { Cell::Data } else { Cell::Unwritten };
                let page = self.pages.entry(page).or_insert_with(|| Box::new([unknown; _]));
                page[start as usize..(start + count) as usize].fill(state);
            } else {
                self.is_full = true;
            }
            cells.start += count;
        }
    }

    /// A load of four or eight bytes.
    pub fn load(&self, address: u64, size: u64) -> Value {
        let cells = cells_of(address, size);
        let stored = || self.values.get(&address).filter(|_| address.is_multiple_of(CELL_BYTES)).copied();
        let value = match (self.cell(cells.start), size) {
            (Cell::Short | Cell::Lower, 4) => stored(),
            (Cell::Lower, 8) if self.cell(cells.start + 1) == Cell::Upper => stored(),
            (Cell::Unwritten, 8) if cells.clone().skip(1).all(|cell| self.cell(cell) == Cell::Unwritten) => {
                Input::at(address).map(Value::input)
            }
            _ => None,
        };
        value.unwrap_or(Value::DATA)
    }

    pub fn store(&mut self, address: u64, size: u64, value: Value) {
        let cells = cells_of(address, size);
        let is_worth_keeping = (value.is_exact || value.has_inputs()) && matches!(size, 4 | 8);
        if !is_worth_keeping || !address.is_multiple_of(CELL_BYTES) || cells.is_empty() {
            return self.fill(cells, Cell::Data);
        }
        // Copying a buffer fills the table with values that nothing reads again. Spills are worth more.
        if self.values.len() == MOST_VALUES {
            self.values.retain(|stored, _| stored.abs_diff(self.stack) < SPILL_REACH);
        }
        self.values.insert(address, value);
        self.fill(cells.start..cells.start + 1, if size == 4 { Cell::Short } else { Cell::Lower });
        self.fill(cells.start + 1..cells.end, Cell::Upper);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_memory_that_the_call_left_alone_is_an_input() {
        let (mut memory, pointer) = (Memory::default(), Value::input(Input::STACK));
        assert_eq!(memory.load(0x1ffc, 8).sole_input(), Input::at(0x1ffc));
        memory.store(0x1ffc, 8, pointer);
        assert_eq!(memory.load(0x1ffc, 8), pointer);
        assert_eq!([memory.load(0x1ff8, 8), memory.load(0x2000, 8)], [Value::DATA; 2]);
        memory.store(0x2003, 1, Value::constant(0));
        assert_eq!(memory.load(0x1ffc, 8), Value::DATA);
    }

    #[test]
    fn after_more_stores_than_fit_nothing_is_an_input() {
        let mut memory = Memory::default();
        memory.store(0x1000, u64::MAX, Value::DATA);
        memory.store(0x5000, 8, Value::constant(1));
        assert_eq!([memory.load(0x5008, 8), memory.load(0x9000, 8)], [Value::DATA; 2]);
    }
}
