//! Small numbers for the addresses that control reaches.
//!
//! With them the block cache can be an array, and a key of the memo fits in one word.

use ptrec_raw::Address;
use ptrec_trace::Mode;
use rustc_hash::FxHashMap;

/// The table of recent addresses takes 64 KiB. A miss in it costs a look-up in a hash map.
const RECENT_BITS: u32 = 12;
/// 2 to the power 64, divided by the golden ratio. Multiplying by it spreads nearby addresses over the top bits.
const HASH_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// An instruction pointer and a CPU mode, in whatever address space.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IpId(pub u32);

impl IpId {
    /// No address. It stands in for an `Option`, which would double the size of the hot tables.
    pub const NONE: Self = Self(0);
}

#[derive(Clone, Copy)]
struct Recent {
    address: Address,
    ip: IpId,
    /// `None` in an empty slot.
    mode: Option<Mode>,
}

pub struct IpTable {
    all: Vec<(Address, Mode)>,
    numbers: FxHashMap<(Address, Mode), IpId>,
    /// Every TIP needs a look-up, and this one takes a single probe.
    recent: Box<[Recent; 1 << RECENT_BITS]>,
}

impl Default for IpTable {
    fn default() -> Self {
        let recent = Box::new([Recent { address: Address(0), ip: IpId::NONE, mode: None }; 1 << RECENT_BITS]);
        Self { all: vec![(Address(0), Mode::Bits64)], numbers: FxHashMap::default(), recent }
    }
}

impl IpTable {
    #[inline]
    pub fn at(&mut self, address: Address, mode: Mode) -> IpId {
        let slot = (address.0.wrapping_mul(HASH_MULTIPLIER) >> (u64::BITS - RECENT_BITS)) as usize;
        let recent = self.recent[slot];
        if recent.address == address && recent.mode == Some(mode) {
            recent.ip
        } else {
            self.look_up(address, mode, slot)
        }
    }

    #[cold]
    fn look_up(&mut self, address: Address, mode: Mode, slot: usize) -> IpId {
        let ip = *self.numbers.entry((address, mode)).or_insert_with(|| {
            self.all.push((address, mode));
            IpId(self.all.len() as u32 - 1)
        });
        self.recent[slot] = Recent { address, ip, mode: Some(mode) };
        ip
    }

    pub fn get(&self, ip: IpId) -> (Address, Mode) {
        self.all[ip.0 as usize]
    }

    pub fn address(&self, ip: IpId) -> Address {
        self.get(ip).0
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }
}
