//! The packer's inner loop, which expands log entries into packets through their templates.
//!
//! It runs once for every fragment that the program runs, and its branches are as hard to predict as the program's. So
//! it takes no lock, keeps the packet writer's state in registers, and has no inner loop on its usual way. Whatever is
//! rare ends the loop, and is left to the caller.

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use ptrec_raw::packet::PacketWriter;
use ptrec_raw::{Address, Generation};

use super::template::{
    FIRST_TNT, HEADER, MAX_PACKET_WORDS, RETURNS, START, TemplateHeader, TntBits, WORDS_ALWAYS_READ,
};
use crate::engines::software::shared::return_stack::{MAX_CALLS_AT_ONCE, ReturnStack};
use crate::engines::software::shared::stream::Pending;

/// The most entries that are packed without a look at the doorbell. That is a few microseconds' work.
pub const BATCH: usize = 512;

/// A large program's templates do not fit into the CPU's caches, so each is fetched this many entries ahead.
const PREFETCH_DISTANCE: usize = 8;

/// Asks the CPU to bring memory into its cache.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    // SAFETY: a prefetch touches nothing, whatever its address.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) };
}

/// Returns how many entries it took, and what the last of them leaves pending.
///
/// It stops before a syscall, before code that is newer than `generation`, before a fragment with a return that cannot
/// be compressed, and when the room for packets runs low.
#[inline(never)]
pub fn expand_templates(
    words: &[AtomicU64],
    entries: &[AtomicU32],
    generation: Generation,
    packets: &mut PacketWriter,
    returns: &mut ReturnStack,
) -> (usize, Pending) {
    let mut packets = packets.burst(BATCH);
    let mut previous = TemplateHeader::default();
    let address = |word: &AtomicU64| Address(word.load(Relaxed));
    for (count, entry) in entries.iter().enumerate() {
        if let Some(later) = entries.get(count + PREFETCH_DISTANCE) {
            prefetch(words.as_ptr().wrapping_add(later.load(Relaxed) as usize + FIRST_TNT));
        }
        let template = words.get(entry.load(Relaxed) as usize..).unwrap_or_default();
        let Some(head) = template.first_chunk::<WORDS_ALWAYS_READ>() else {
            return (count, previous.pending());
        };
        let header = TemplateHeader(head[HEADER].load(Relaxed));
        if header.generation() > generation || !packets.has_room(MAX_PACKET_WORDS) {
            return (count, previous.pending());
        }
        // This fragment's start is where the previous one's last branch went.
        match previous.pending() {
            Pending::Return => returns.return_to(address(&head[START]), &mut packets),
            Pending::Tip => packets.tip(address(&head[START])),
            Pending::Nothing | Pending::Enable => {}
        }
        // No count is larger, but `min` lets the compiler drop the bounds checks.
        let returned = usize::from(header.returns()).min(MAX_CALLS_AT_ONCE);
        let called = usize::from(header.calls());
        if returned + called > 0 {
            let targets = std::array::from_fn(|index| address(&head[RETURNS + index]));
            if !returns.return_several(targets, header.returns()) {
                return (count, Pending::Nothing);
            }
            let return_addresses = std::array::from_fn(|index| address(&head[RETURNS + returned + index]));
            returns.call_several(return_addresses, header.calls());
        }
        let tnt = TntBits(head[FIRST_TNT].load(Relaxed));
        packets.tnt(tnt.bits(), tnt.count());
        if header.has_tips()
            && let Some(([first_tip, last_tip, last_tnt, length], bytes)) =
                template.get(RETURNS + returned + called..).and_then(<[_]>::split_first_chunk)
        {
            // The limit matters only if the program has overwritten its log, so that this is no real template.
            let length = (length.load(Relaxed) as usize).min(8 * MAX_PACKET_WORDS);
            let last_tnt = TntBits(last_tnt.load(Relaxed));
            packets.tip(address(first_tip));
            let bytes = bytes.iter().take(length.div_ceil(8)).map(|word| word.load(Relaxed));
            packets.splice(bytes, length, address(last_tip));
            packets.tnt(last_tnt.bits(), last_tnt.count());
        }
        previous = header;
    }
    (entries.len(), previous.pending())
}
