//! Small numbers for the addresses that control reaches.
//!
//! With them the block cache can be an array, and a key of the memo fits in one word.

use ptrec_raw::Address;
use ptrec_trace::Mode;
use ptrec_trace::write::{HASH_MULTIPLIER, IdTable};

/// A table of recent addresses takes 128 KiB. A miss in it costs a look-up in a hash table.
const RECENT_BITS: u32 = 13;

/// An instruction pointer and a CPU mode, in whatever address space.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IpId(pub u32);

impl IpId {
    /// No address. It stands in for an `Option`, which would double the size of the hot tables.
    pub const NONE: Self = Self(0);
}

/// The addresses that were asked for lately in one mode. Every TIP needs a look-up, and this one takes a single probe.
pub struct RecentIps([(Address, IpId); 1 << RECENT_BITS]);

impl RecentIps {
    /// An empty slot has an address that belongs in another one.
    #[inline(never)]
    fn new() -> Box<Self> {
        let mut recent = Box::new(Self([(Address(0), IpId::NONE); _]));
        recent.0[Self::slot(Address(0))].0 = Address(1);
        recent
    }

    #[inline]
    fn slot(address: Address) -> usize {
        (address.0.wrapping_mul(HASH_MULTIPLIER) >> (u64::BITS - RECENT_BITS)) as usize
    }

    #[inline]
    pub fn get(&self, address: Address) -> Option<IpId> {
        let (recent, ip) = self.0[Self::slot(address)];
        (recent == address).then_some(ip)
    }
}

pub struct IpTable {
    all: Vec<(Address, Mode)>,
    numbers: IdTable,
    /// By mode.
    recent: [Option<Box<RecentIps>>; 3],
}

impl Default for IpTable {
    fn default() -> Self {
        Self {
            all: vec![(Address(0), Mode::Bits64)],
            numbers: IdTable::default(),
            recent: Default::default(),
        }
    }
}

impl IpTable {
    #[inline]
    pub fn recent(&mut self, mode: Mode) -> &mut RecentIps {
        self.recent[mode as usize].get_or_insert_with(RecentIps::new)
    }

    #[inline]
    pub fn at(&mut self, address: Address, mode: Mode) -> IpId {
        self.recent(mode).get(address).unwrap_or_else(|| self.make_recent(address, mode))
    }

    #[cold]
    fn make_recent(&mut self, address: Address, mode: Mode) -> IpId {
        let ip = self.look_up(address, mode);
        self.recent(mode).0[RecentIps::slot(address)] = (address, ip);
        ip
    }

    /// As [`Self::at`], for an address that will not be asked for again soon.
    #[inline]
    pub fn look_up(&mut self, address: Address, mode: Mode) -> IpId {
        let new = self.all.len() as u32;
        let id = self.numbers.find_or_add(address.0, new, |id| self.all[id as usize] == (address, mode));
        if id == new {
            self.all.push((address, mode));
        }
        IpId(id)
    }

    /// Makes a later [`Self::look_up`] of this address quicker, by [`IdTable::prepare`].
    #[inline]
    pub fn prepare(&self, address: Address) {
        self.numbers.prepare(address.0);
    }

    pub fn clear(&mut self) {
        self.all.truncate(1);
        self.numbers.clear();
        self.recent = Default::default();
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
