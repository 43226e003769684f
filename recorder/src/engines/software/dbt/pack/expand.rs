//! The packer's inner loop, which expands log entries into packets through their templates.
//!
//! It runs once for every fragment that the program runs, and its branches are as hard to predict as the program's. So
//! it takes no lock, keeps the state of the packets and of the return stack in registers, and copies what it can.
//! Whatever is rare ends the loop, and is left to the caller.

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Acquire, Ordering::Relaxed};

use ptrec_raw::packet::{Burst, PacketWriter};
use ptrec_raw::{Address, Generation};

use super::exit_table::{ExitTable, TemplateStart};
use super::template::{
    FIRST_TNT, HEADER, MAX_PACKET_WORDS, RETURNS, START, TemplateHeader, TntBits, WORDS_ALWAYS_READ,
};
use crate::engines::software::dbt::runtime::ExitId;
use crate::engines::software::shared::return_stack::{BorrowedStack, MAX_CALLS_AT_ONCE, ReturnStack};
use crate::engines::software::shared::stream::Pending;

/// The most entries that are packed without a look at the doorbell. That is a few microseconds' work.
pub const BATCH: usize = 512;

/// Asks the CPU to bring memory into its cache.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    // SAFETY: a prefetch touches nothing, whatever its address.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) };
}

/// The templates of the exits at the start of some log.
///
/// A large program's templates do not all fit into the CPU's caches. Finding them first, in a loop with no branch that
/// is hard to predict, lets the CPU wait for many at once.
pub struct Templates<'a> {
    pub words: &'a [AtomicU64],
    pub starts: &'a [TemplateStart],
}

impl<'a> Templates<'a> {
    /// They end before the first entry that has none, such as a syscall's mark.
    #[inline(never)]
    pub fn find(table: &'a ExitTable, entries: &[AtomicU32], room: &'a mut [TemplateStart; BATCH]) -> Self {
        let (words, starts) = (table.words(), table.starts());
        let mut count = 0;
        for (entry, found) in entries.iter().zip(&mut *room) {
            let id = ExitId(entry.load(Relaxed));
            let known = starts.get(id.0 as usize).map(|start| TemplateStart(start.load(Acquire)));
            let known = known.filter(|&start| start != TemplateStart::NONE);
            let Some(start) = known.or_else(|| table.build_template(id)) else { break };
            let template = words.as_ptr().wrapping_add(start.0 as usize);
            prefetch(template);
            prefetch(template.wrapping_add(WORDS_ALWAYS_READ / 2));
            *found = start;
            count += 1;
        }
        Self { words, starts: &room[..count] }
    }

    /// Where the first template's fragment starts, and the generation of its code.
    pub fn first_code(&self) -> Option<(Address, Generation)> {
        let template = &self.words[self.starts.first()?.0 as usize..];
        let header = TemplateHeader(template[HEADER].load(Relaxed));
        Some((Address(template[START].load(Relaxed)), header.generation()))
    }
}

/// Returns how many templates it took, and what the last of them leaves pending.
///
/// It stops before code that is newer than `generation`, before a fragment with a return that cannot be compressed, and
/// when the room for packets runs low.
#[inline(never)]
pub fn expand_templates(
    &Templates { words, starts }: &Templates,
    generation: Generation,
    packets: &mut PacketWriter,
    returns: &mut ReturnStack,
) -> (usize, Pending) {
    let (mut packets, mut returns) = (packets.burst(BATCH), returns.borrow());
    let newest = TemplateHeader::newest_of(generation);
    let mut previous = TemplateHeader::default();
    let mut rest = starts;
    while let [start, later @ ..] = rest
        && let Some(head) = head_of(words, *start)
    {
        let header = TemplateHeader(head[HEADER].load(Relaxed));
        // This fragment's start is where the previous one's last branch went.
        let start_address = address(&head[START]);
        let (mut follows_return, mut follows_tip) = (previous.ends_in_return(), previous.ends_in_tip());
        if header > newest {
            break;
        }
        if follows_return && !returns.expects(start_address, 0) {
            if header.returns() > 0 {
                break;
            }
            returns.forget();
            (follows_return, follows_tip) = (false, true);
        }
        if !header.has_returns_or_calls() {
            returns.pop(follows_return.into());
        } else if !follow_calls(head, header, follows_return, &mut returns) {
            break;
        }
        if follows_tip {
            packets.tip(start_address);
        }
        (previous, rest) = (header, later);

        let first = head[FIRST_TNT].load(Relaxed);
        if !header.has_whole_packets() {
            let tnt = TntBits(first).after_return_if(follows_return);
            packets.tnt(tnt.bits(), tnt.count());
        } else {
            packets.whole_tnt_packets(follows_return, first, header.first_tnt_bytes());
            if header.has_tips() {
                let tips = start.0 as usize + RETURNS + usize::from(header.returns() + header.calls());
                write_tips(&words[tips..], &mut packets);
            }
        }
        if !packets.has_room(MAX_PACKET_WORDS) {
            break;
        }
    }
    (starts.len() - rest.len(), previous.pending())
}

/// Returns false, and changes nothing, unless all of a template's returns can be compressed.
#[inline(always)]
fn follow_calls(
    head: &[AtomicU64; WORDS_ALWAYS_READ],
    header: TemplateHeader,
    follows_return: bool,
    returns: &mut BorrowedStack,
) -> bool {
    // No count is larger, but `min` lets the compiler drop the bounds checks.
    let (targets, calls) = head[RETURNS..].split_at(usize::from(header.returns()).min(MAX_CALLS_AT_ONCE));
    let mut returned = u8::from(follows_return);
    for target in targets {
        if !returns.expects(address(target), returned) {
            return false;
        }
        returned += 1;
    }
    returns.pop(returned);
    returns.push(std::array::from_fn(|index| address(&calls[index])), header.calls());
    true
}

/// Writes a template's packets from its first TIP on.
#[inline(always)]
fn write_tips(tips: &[AtomicU64], packets: &mut Burst) {
    if let Some(([first_tip, last_tip, length], bytes)) = tips.split_first_chunk() {
        packets.tip(address(first_tip));
        packets.splice(|index| bytes[index].load(Relaxed), length.load(Relaxed) as usize, address(last_tip));
    }
}

#[inline(always)]
fn head_of(words: &[AtomicU64], start: TemplateStart) -> Option<&[AtomicU64; WORDS_ALWAYS_READ]> {
    words.get(start.0 as usize..start.0 as usize + WORDS_ALWAYS_READ)?.first_chunk()
}

#[inline(always)]
fn address(word: &AtomicU64) -> Address {
    Address(word.load(Relaxed))
}
