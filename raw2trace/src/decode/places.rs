//! Small numbers for the addresses that control reaches.

use ptrec_raw::Address;
use ptrec_trace::Mode;
use rustc_hash::FxHashMap;

const RECENT_BITS: u32 = 12;

/// An address and a mode, in whatever address space.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place(pub u32);

impl Place {
    pub const NONE: Self = Self(0);
}

pub struct Places {
    all: Vec<(Address, Mode)>,
    numbers: FxHashMap<(Address, Mode), Place>,
    /// Every TIP needs a look-up, and this one takes a single probe.
    recent: Box<[(Address, Place, Option<Mode>); 1 << RECENT_BITS]>,
}

impl Default for Places {
    fn default() -> Self {
        let recent = Box::new([(Address(0), Place::NONE, None); 1 << RECENT_BITS]);
        Self { all: vec![(Address(0), Mode::Bits64)], numbers: FxHashMap::default(), recent }
    }
}

impl Places {
    #[inline]
    pub fn at(&mut self, address: Address, mode: Mode) -> Place {
        let slot = (address.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - RECENT_BITS)) as usize;
        match self.recent[slot] {
            (known, place, known_mode) if known == address && known_mode == Some(mode) => place,
            _ => self.look_up(address, mode, slot),
        }
    }

    #[cold]
    fn look_up(&mut self, address: Address, mode: Mode, slot: usize) -> Place {
        let place = *self.numbers.entry((address, mode)).or_insert_with(|| {
            self.all.push((address, mode));
            Place(self.all.len() as u32 - 1)
        });
        self.recent[slot] = (address, place, Some(mode));
        place
    }

    pub fn get(&self, place: Place) -> (Address, Mode) {
        self.all[place.0 as usize]
    }

    pub fn address(&self, place: Place) -> Address {
        self.get(place).0
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }
}
