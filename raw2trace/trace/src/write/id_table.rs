//! Finds the id of a value that is kept in a list.

/// 2^64 divided by the golden ratio. The top bits of a product with it depend on all bits of the other factor.
pub const HASH_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

const FEWEST_SLOTS: usize = 64;

/// A hash table that holds only ids. The values stay in their owner's list, and the owner compares them.
///
/// The tables of a large program's code have millions of entries, so their cost is that of misses in the CPU's caches.
/// A slot here has 8 bytes, a new value costs one miss, and growing reads no value again. Probing is linear.
#[derive(Default)]
pub struct IdTable {
    slots: Vec<Slot>,
    count: usize,
}

#[derive(Clone, Copy)]
struct Slot {
    hash: u32,
    id: u32,
}

const EMPTY: Slot = Slot { hash: 0, id: u32::MAX };

#[inline]
fn shortened(hash: u64) -> u32 {
    (hash.wrapping_mul(HASH_MULTIPLIER) >> u32::BITS) as u32
}

impl IdTable {
    /// Adds a word to a hash, which begins as any first word.
    #[inline]
    pub fn mix(hash: u64, word: u64) -> u64 {
        hash.wrapping_mul(HASH_MULTIPLIER).rotate_left(26) ^ word
    }

    /// The id with this hash that `is_wanted` accepts. If there is none, adds `new` and gives that.
    #[inline]
    pub fn find_or_add(&mut self, hash: u64, new: u32, is_wanted: impl Fn(u32) -> bool) -> u32 {
        self.find_or_add_with(hash, || new, is_wanted)
    }

    /// As [`Self::find_or_add`], for an id that is made only when it is needed.
    #[inline]
    pub fn find_or_add_with(
        &mut self,
        hash: u64,
        new: impl FnOnce() -> u32,
        is_wanted: impl Fn(u32) -> bool,
    ) -> u32 {
        if 2 * self.count >= self.slots.len() {
            self.grow();
        }
        let hash = shortened(hash);
        let mut index = self.home(hash);
        loop {
            let slot = &mut self.slots[index];
            if slot.id == EMPTY.id {
                *slot = Slot { hash, id: new() };
                self.count += 1;
                return slot.id;
            }
            if slot.hash == hash && is_wanted(slot.id) {
                return slot.id;
            }
            index = (index + 1) & (self.slots.len() - 1);
        }
    }

    /// Loads the slot at which a search will begin. Doing so for several searches first lets their misses overlap.
    #[inline]
    pub fn prepare(&self, hash: u64) {
        std::hint::black_box(self.slots.get(self.home(shortened(hash))).map(|slot| slot.id));
    }

    /// Empties it, and leaves room for as many ids as it had.
    pub fn clear(&mut self) {
        self.slots.clear();
        self.slots.resize((2 * self.count + 1).next_power_of_two().max(FEWEST_SLOTS), EMPTY);
        self.count = 0;
    }

    /// Slots are in order of hash, so growing goes through both tables from start to end.
    #[inline]
    fn home(&self, hash: u32) -> usize {
        (hash as usize * self.slots.len()) >> u32::BITS
    }

    #[cold]
    fn grow(&mut self) {
        let length = FEWEST_SLOTS.max(2 * self.slots.len());
        for slot in std::mem::replace(&mut self.slots, vec![EMPTY; length]) {
            if slot.id != EMPTY.id {
                let mut index = self.home(slot.hash);
                while self.slots[index].id != EMPTY.id {
                    index = (index + 1) & (length - 1);
                }
                self.slots[index] = slot;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_keep_their_ids_through_collisions_and_growth() {
        let mut table = IdTable::default();
        for count in [1000, 10] {
            for _ in 0..2 {
                for value in 0..count {
                    assert_eq!(table.find_or_add((value / 3).into(), value, |id| id == value), value);
                }
            }
            assert_eq!(table.count, count as usize);
            table.clear();
        }
    }
}
