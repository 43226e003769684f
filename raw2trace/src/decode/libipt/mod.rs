//! Lets libipt find the path through one PSB period.
//!
//! libipt gives blocks and events, and they are passed to the same [`Follower`] that our own walker uses. The follower
//! puts times and anchored events along the path by the cursor into our scan of the packets. libipt knows nothing of
//! that cursor, so it is moved here, by one TNT bit or TIP for each block that needs one, and set anew at each flow
//! event.
//!
//! libipt cuts blocks elsewhere than we do, and says where a block went only with the next. So its instructions are
//! matched against our own blocks, and each of those stays *pending* until the next address is known.
//!
//! After an error libipt can resume only at a PSB. To lose no more than our own decoder does, a PSB+ is made up for the
//! next flow event that gives an address, and a new libipt decoder starts there.

mod confirm;
mod ffi;

use std::cell::Cell;

use ptrec_raw::packet::opcode::{EXTENDED, MODE, TIP_PGD, extended};
use ptrec_raw::packet::{PSB, Packet, PacketReader};
use ptrec_raw::{Address, Generation, SpaceId};
use ptrec_trace::{Encoding, Flow, GapCause, Mode, Transaction};

use self::ffi::{BlockDecoder, LibiptError, LibiptItem, SectionId, Sections};
use super::block::Block;
use super::body::Bodies;
use super::cache::{CodeScope, Node};
use super::cycle::CycleDetector;
use super::follower::Follower;
use super::ips::IpId;
use super::path::{NoteKind, STALE_LIBIPT_RETURNS};
use super::return_stack::ReturnStack;
use super::scan::{AsyncCause, FlowEventKind, ScannedPeriod};
use super::synthetic::{FULL_FUP, async_disable_at};
use super::tnt::is_taken;
use crate::memory::{Generations, Memory};

/// libipt's list of sections takes quadratic time to fill.
const MOST_SECTIONS: usize = 64;
/// Handing the sections to the decoder of a shorter period costs more than it gains.
const SHORTEST_MAPPED_PERIOD: usize = 1024;
/// The length of [`psb_plus`]. That much room is left before the packets, so that one can be put before any of them.
const PSB_PLUS_LENGTH: usize = 29;

/// What one worker keeps of libipt from period to period.
#[derive(Default)]
pub struct Libipt {
    sections: Sections,
    /// The address spaces whose files libipt has mapped, and its ids for those.
    mapped: Option<([SpaceId; 2], Vec<SectionId>)>,
}

impl Libipt {
    /// Walks a period that the follower has scanned, which is at `offset` in its batch.
    pub fn walk(&mut self, follower: &mut Follower, period: &[u8], offset: usize) {
        let Some(&last) = follower.scanned.flow_events.last() else { return };
        let mut packets = with_stop(follower.scanned, period);
        // Mapped files are faster, but libipt caches what it reads from them, so they serve only while the code stays
        // put.
        let is_steady = !follower.is_changing && !follower.generation_changes_before(offset + period.len());
        let inputs = follower.inputs;
        let scope = Cell::new(follower.cache.scope);
        let is_mapped = is_steady && self.map(inputs.memory, scope.get().spaces, period);
        let read = |address, buffer: &mut [u8]| read_code(inputs.memory, scope.get(), address, buffer);
        let mapped = self.mapped(is_mapped);
        let mut walker = LibiptWalker {
            follower,
            pending: None,
            mode: Mode::Bits64,
            next_event: 0,
            async_cause: AsyncCause::Interrupt,
            cycle_detector: CycleDetector::default(),
            returns: ReturnStack::default(),
            has_stale_returns: false,
        };
        let mut start = with_mode(&mut packets, period);
        let mut earlier = None;
        loop {
            let mut decoder = BlockDecoder::new(
                &packets[start..],
                inputs.capabilities.errata_of,
                &self.sections,
                mapped,
                &read,
            );
            let Err(cause) = walker.run(&mut decoder, &scope) else { break };
            drop(decoder);
            // An earlier gap also explains a compressed return without its call. After an overflow the CPU writes none.
            let cause = earlier.filter(|_| cause == GapCause::Mismatch).unwrap_or(cause);
            earlier = Some(cause.clone()).filter(|cause| *cause != GapCause::Overflow);
            let Some((at, ip)) = walker.recover(cause) else { return };
            // libipt begins only at a PSB, so one is made up and written over the packets that are done with.
            let mut reader = PacketReader::new(period, at - offset);
            // The scan has read this packet before, so it cannot fail.
            reader.read().ok();
            start = reader.offset;
            let (address, mode) = walker.follower.cache.ips.get(ip);
            packets[start..][..PSB_PLUS_LENGTH].copy_from_slice(&psb_plus(address, mode));
        }
        match last.kind {
            FlowEventKind::Overflow => follower.lose(GapCause::Overflow),
            kind => follower.end_period(kind),
        }
    }

    /// Maps the files of these spaces if that pays for this period, and gives whether it does.
    fn map(&mut self, memory: &Memory, spaces: [SpaceId; 2], period: &[u8]) -> bool {
        let pays = period.len() >= SHORTEST_MAPPED_PERIOD;
        if pays && self.mapped.as_ref().is_none_or(|mapped| mapped.0 != spaces) {
            self.mapped = Some((spaces, self.add_sections(memory, spaces)));
        }
        pays
    }

    fn mapped(&self, is_mapped: bool) -> &[SectionId] {
        self.mapped.as_ref().filter(|_| is_mapped).map_or(&[], |mapped| &mapped.1)
    }

    /// libipt is much faster on files than through a callback, so it gets the largest that never change.
    fn add_sections(&mut self, memory: &Memory, spaces: [SpaceId; 2]) -> Vec<SectionId> {
        // What cannot be listed here comes through the callback too.
        let ranges =
            spaces.into_iter().flat_map(|space| memory.code_ranges(space, Generation(0)).unwrap_or_default());
        let mut constant =
            Vec::from_iter(ranges.filter(|it| it.generations == Generations::ALL && it.file.is_some()));
        constant.sort_by_key(|it| std::cmp::Reverse(it.bytes.len()));
        constant
            .iter()
            .take(MOST_SECTIONS)
            .filter_map(|it| {
                let (image, offset) = it.file?;
                self.sections.add(image.file()?, offset, it.bytes.len() as u64, it.address)
            })
            .collect()
    }
}

/// A period's packets, after room for a PSB+, and with an end at which libipt stops.
fn with_stop(scanned: &ScannedPeriod, period: &[u8]) -> Vec<u8> {
    use FlowEventKind::{Async, Enable, NextPsb, Transaction};
    let mut packets = [&[0; PSB_PLUS_LENGTH], period].concat();
    // libipt cannot be told to stop at an address, except by the packets for an interrupt there.
    if let [.., before, last] = scanned.flow_events[..]
        && let (Enable(_) | Async { to: Some(_), .. } | Transaction(..), NextPsb(Some(address))) =
            (before.kind, last.kind)
    {
        packets.extend(async_disable_at(address));
    }
    packets
}

/// Makes sure that the PSB+ of these packets, which come from [`with_stop`], has a mode. Gives where it then begins.
///
/// An overflow may take the MODE.Exec that is still to come, and libipt would then read the code as if it had 16 bits.
/// It is given the mode that our own decoder begins with.
fn with_mode(packets: &mut [u8], period: &[u8]) -> usize {
    if psb_plus_has_mode(period) {
        return PSB_PLUS_LENGTH;
    }
    let psb_with_mode = [PSB.as_slice(), &mode_packet(Mode::Bits64)].concat();
    let start = PSB_PLUS_LENGTH + PSB.len() - psb_with_mode.len();
    packets[start..][..psb_with_mode.len()].copy_from_slice(&psb_with_mode);
    start
}

fn read_code(memory: &Memory, scope: CodeScope, address: Address, buffer: &mut [u8]) -> usize {
    let (space, generations) = scope.at(address);
    match memory.copy(space, generations.first, address, buffer).0.len() {
        0 => memory.copy(space, generations.last, address, buffer).0.len(),
        length => length,
    }
}

struct LibiptWalker<'d, 'a, 's> {
    follower: &'d mut Follower<'a, 's>,
    /// The block at the follower's address, and how many of its instructions libipt has given.
    pending: Option<(Node, usize)>,
    mode: Mode,
    /// The index of the first flow event that has not been reached.
    next_event: usize,
    /// Why the next asynchronous branch happens. libipt reports an abort just before its branch.
    async_cause: AsyncCause,
    cycle_detector: CycleDetector,
    /// The CPU's stack, which every return pops. libipt pops its own only at compressed ones.
    returns: ReturnStack,
    /// Whether a return has popped our stack and not libipt's, so that the two may differ.
    has_stale_returns: bool,
}

struct UsedPacket {
    /// The TNT bit that was next, which has a meaning only if the block used it.
    bit: bool,
    /// Whether the block needs a packet, and that came.
    exists: bool,
}

impl LibiptWalker<'_, '_, '_> {
    /// Takes all that libipt finds, until the period ends or libipt fails.
    fn run(&mut self, decoder: &mut BlockDecoder, scope: &Cell<CodeScope>) -> Result<(), GapCause> {
        loop {
            // While the code changes, libipt must read the version for the packet after the pending block's.
            if self.follower.is_changing {
                let cursor = self.follower.cursor;
                self.follower.cursor.tnt += u32::from(
                    self.pending
                        .is_some_and(|(node, given)| given == self.length(&node) && node.needs_packet()),
                );
                self.follower.narrow_scope();
                self.follower.cursor = cursor;
            }
            scope.set(self.follower.cache.scope);
            match decoder.next() {
                Ok(item) if self.take(item)? => {}
                Ok(_) => return Ok(()),
                Err(LibiptError::End) => return self.settle_unknown(),
                Err(error) => {
                    // Control ran off the end of what can be read.
                    if let (LibiptError::NoCode | LibiptError::BadInstruction, Some((node, length))) =
                        (error, self.pending)
                        && let part @ Node { flow: Flow::Next, .. } = self.part(node, length)
                    {
                        self.arrive(self.follower.cache.ips.address(part.next))?;
                    }
                    self.settle_unknown()?;
                    return Err(match error {
                        LibiptError::NoCode => GapCause::MissingCode,
                        LibiptError::BadInstruction => GapCause::InvalidInstruction,
                        LibiptError::BadPacket => GapCause::BadPacket,
                        LibiptError::End | LibiptError::Mismatch => {
                            self.lost_deferred_tip().unwrap_or(GapCause::Mismatch)
                        }
                    });
                }
            }
        }
    }

    /// libipt sees a contradiction where a TNT came out and the TIP that was deferred behind it did not.
    /// If that is the case at the current block, gives the cause of the loss.
    fn lost_deferred_tip(&mut self) -> Option<GapCause> {
        let cursor = self.follower.cursor;
        let next_event = *self.follower.scanned.flow_events.get(self.next_event)?;
        let has_only_bits_left = next_event.cursor.tip == cursor.tip && cursor.tnt < next_event.cursor.tnt;
        if self.follower.ip == IpId::NONE || !has_only_bits_left {
            return None;
        }
        let node = self.follower.node().ok()?;
        match next_event.kind {
            _ if !node.needs_packet() || matches!(node.flow, Flow::Conditional | Flow::Return) => None,
            FlowEventKind::Overflow => Some(GapCause::Overflow),
            FlowEventKind::End => Some(GapCause::CutShort),
            _ => None,
        }
    }

    /// Marks a gap, and skips to the next flow event that gives an address. Gives its offset and that address.
    fn recover(&mut self, cause: GapCause) -> Option<(usize, IpId)> {
        self.follower.lose(cause);
        self.pending = None;
        self.async_cause = AsyncCause::Interrupt;
        self.cycle_detector = CycleDetector::default();
        let leads_to = |kind| match kind {
            FlowEventKind::Enable(ip) | FlowEventKind::Async { to: Some(ip), .. } => Some(ip),
            _ => None,
        };
        let index = self.find_event(|kind| leads_to(kind).is_some())?;
        let event = self.follower.scanned.flow_events[index];
        let ip = leads_to(event.kind)?;
        self.follower.catch_up(event.offset);
        self.pass_event(index);
        self.follower.enable(ip, self.follower.cursor.progress());
        Some((event.offset, ip))
    }

    /// Passes on what libipt found, and gives whether the period goes on.
    fn take(&mut self, item: LibiptItem) -> Result<bool, GapCause> {
        match item {
            LibiptItem::Block { address, instructions, mode } => {
                self.mode = mode;
                self.add(address, instructions)?;
            }
            LibiptItem::Unreadable(address) => self.arrive(address)?,
            LibiptItem::Mode(mode) => self.mode = mode,
            LibiptItem::Enabled(at) => self.enable(at),
            LibiptItem::Overflow(resumes_at) => self.overflow(resumes_at)?,
            LibiptItem::Disabled(to) => {
                let (node, length) = self.pending.take().ok_or(GapCause::Mismatch)?;
                let node = self.part(node, length);
                self.follower.disable(&node, to);
                self.reach_event(|kind| matches!(kind, FlowEventKind::Disable(_)));
            }
            LibiptItem::Async { from, to } => {
                self.arrive(from)?;
                let Some(event) = self.find_event(|kind| matches!(kind, FlowEventKind::Async { .. })) else {
                    return Ok(false);
                };
                let to = to.map(|to| self.follower.cache.ips.at(to, self.mode));
                self.follower.catch_up(self.follower.scanned.flow_events[event].offset);
                self.follower.async_branch(to, std::mem::take(&mut self.async_cause), event);
                self.pass_event(event);
            }
            LibiptItem::Transaction { aborted: true, .. } => self.async_cause = AsyncCause::TransactionAbort,
            LibiptItem::Transaction { at: Some(at), speculative, .. } => {
                self.arrive(at)?;
                self.follower.path.note(NoteKind::Transaction(if speculative {
                    Transaction::Begin
                } else {
                    Transaction::Commit
                }));
                self.reach_event(|kind| matches!(kind, FlowEventKind::Transaction(..)));
            }
            LibiptItem::Transaction { .. } | LibiptItem::Other => {}
        }
        Ok(true)
    }

    /// Packets were lost. `resumes_at` is where the path goes on, if tracing was on then.
    fn overflow(&mut self, resumes_at: Option<Address>) -> Result<(), GapCause> {
        self.settle_unknown()?;
        self.follower.lose(GapCause::Overflow);
        self.reach_event(|kind| kind == FlowEventKind::Overflow);
        // The scanner has dropped the address if the next PSB+ shows that tracing was off (erratum APL12).
        let next = self.follower.scanned.flow_events.get(self.next_event);
        if let Some(at) = resumes_at
            && next.is_none_or(|event| event.kind != FlowEventKind::NextPsb(None))
        {
            self.enable(at);
        }
        Ok(())
    }

    fn enable(&mut self, at: Address) {
        let flow_events = &self.follower.scanned.flow_events;
        let ip = match flow_events.get(self.next_event).map(|event| (event.kind, event.offset)) {
            Some((FlowEventKind::Enable(ip), offset)) if self.follower.cache.ips.address(ip) == at => {
                self.follower.catch_up(offset);
                self.pass_event(self.next_event);
                ip
            }
            _ => self.follower.cache.ips.at(at, self.mode),
        };
        self.follower.enable(ip, self.follower.cursor.progress());
    }

    /// The index of the next flow event of a kind.
    fn find_event(&self, wanted: impl Fn(FlowEventKind) -> bool) -> Option<usize> {
        (self.next_event..self.follower.scanned.flow_events.len())
            .find(|event| wanted(self.follower.scanned.flow_events[*event].kind))
    }

    /// Moves our cursor past the next flow event of a kind, which libipt has just reported.
    fn reach_event(&mut self, wanted: impl Fn(FlowEventKind) -> bool) {
        if let Some(event) = self.find_event(wanted) {
            self.pass_event(event);
        }
    }

    fn pass_event(&mut self, event: usize) {
        self.follower.cursor = self.follower.scanned.flow_events[event].cursor_after();
        self.next_event = event + 1;
    }

    fn length(&self, node: &Node) -> usize {
        self.follower.cache.block(node.block).shape.instructions.into()
    }

    /// The first instructions of a block, or all of it.
    fn part(&mut self, node: Node, length: usize) -> Node {
        if length < self.length(&node) { self.follower.cache.prefix(node.block, length) } else { node }
    }

    /// Adds instructions, which libipt may cut into blocks elsewhere than we do.
    fn add(&mut self, mut address: Address, mut instructions: usize) -> Result<(), GapCause> {
        while instructions > 0 {
            let (node, given) = match self.pending {
                Some((node, given)) if given < self.length(&node) => {
                    let cache = &self.follower.cache;
                    let next =
                        cache.block(node.block).instructions(&cache.bodies).nth(given).map(|(at, _)| at);
                    if next != Some(address) {
                        return Err(GapCause::Mismatch);
                    }
                    (node, given)
                }
                _ => {
                    self.arrive(address)?;
                    if self.cycle_detector.detect(self.follower.ip, self.follower.cursor) {
                        return Err(GapCause::Mismatch);
                    }
                    let node = self.follower.node()?;
                    if is_beyond_libipt(self.follower.cache.block(node.block), &self.follower.cache.bodies) {
                        return Err(GapCause::InvalidInstruction);
                    }
                    (node, 0)
                }
            };
            let more = instructions.min(self.length(&node) - given);
            self.pending = Some((node, given + more));
            address = self.follower.cache.block(node.block).end();
            instructions -= more;
        }
        Ok(())
    }

    /// Control is at `address`, which tells how the pending block ended.
    fn arrive(&mut self, address: Address) -> Result<(), GapCause> {
        let Some((node, length)) = self.pending.take() else {
            if self.follower.address() != Some(address) || self.next_event == 0 {
                self.enable(address);
            }
            return Ok(());
        };
        let node = self.part(node, length);
        let ip = self.follower.cache.ips.at(address, self.mode);
        let bits_before = self.follower.cursor.tnt;
        let bit = self.use_packet(&node).bit;
        if node.pushes {
            self.returns.push(node.next);
        } else if node.flow == Flow::Return {
            let is_compressed = self.follower.cursor.tnt > bits_before;
            let popped = self.returns.pop();
            self.has_stale_returns |= !is_compressed && popped.is_some();
            if is_compressed && self.has_stale_returns && popped.is_some_and(|popped| popped != ip) {
                self.follower.path.has_stale_libipt_returns = true;
                return Err(GapCause::Unsupported(STALE_LIBIPT_RETURNS.to_owned()));
            }
        }
        let taken = match node.flow {
            // The addresses cannot show whether a branch to the next instruction was taken.
            Flow::Conditional if node.next == node.target => bit,
            Flow::Conditional if ip == node.next || ip == node.target => ip == node.target,
            Flow::Next if ip == node.next => false,
            Flow::Jump | Flow::Call if ip == node.target => true,
            Flow::Conditional | Flow::Next | Flow::Jump | Flow::Call => return Err(GapCause::Mismatch),
            _ => true,
        };
        self.follower.step(&node, taken, ip);
        if self.follower.path.is_between_runs() {
            self.follower.pass_annotations();
        }
        Ok(())
    }

    /// Moves our cursor past the packet for a block.
    fn use_packet(&mut self, node: &Node) -> UsedPacket {
        let Follower { scanned, cursor, .. } = &mut *self.follower;
        let Some(tip) = scanned.tips.get(cursor.tip as usize) else {
            return UsedPacket { bit: false, exists: false };
        };
        let before = *cursor;
        match node.flow {
            Flow::Conditional | Flow::Return if cursor.tnt < tip.tnt => cursor.tnt += 1,
            Flow::Conditional => {}
            _ => cursor.tip += u32::from(node.needs_packet() && tip.ip != IpId::NONE),
        }
        UsedPacket { bit: is_taken(&scanned.tnt_bits, before.tnt), exists: *cursor != before }
    }

    /// libipt gives a block without saying where it went if the packets end or overflow next.
    /// It counts if its own packet came, and what libipt supposes beyond the last packet does not.
    ///
    /// Unlike our own walker, this leaves the times before that packet to be noted after the gap. So a gap for an
    /// overflow may have an earlier time under libipt, although the instructions are the same.
    fn settle_unknown(&mut self) -> Result<(), GapCause> {
        let Some((node, length)) = self.pending.take() else { return Ok(()) };
        if length < self.length(&node) {
            return Ok(());
        }
        let before = self.follower.cursor;
        let UsedPacket { bit, exists: true } = self.use_packet(&node) else { return Ok(()) };
        let next = match node.flow {
            Flow::Conditional if bit => Some(node.target),
            Flow::Conditional => Some(node.next),
            Flow::Return if self.follower.cursor.tnt > before.tnt => self.returns.pop(),
            _ => Some(self.follower.scanned.tips[before.tip as usize].ip),
        };
        // A compressed return whose call is unknown leaves the path at that return.
        if let Some(next) = next {
            self.follower.step(&node, bit || node.flow != Flow::Conditional, next);
        }
        Ok(())
    }
}

fn is_beyond_libipt(block: &Block, bodies: &Bodies) -> bool {
    (block.shape.has_unknown || block.shape.flow == Flow::FarReturn)
        && bodies.get(block.body).encodings().any(|it| is_misread(&it) || is_fred_return(&it))
}

/// libipt gives a wrong length to many instructions that are newer than it is, and would lose step.
fn is_misread(encoding: &Encoding) -> bool {
    encoding.unknown && measure(encoding) != Some(encoding.bytes().len())
}

/// libipt takes `erets` and `eretu` for `clac`, and runs on past them.
fn is_fred_return(encoding: &Encoding) -> bool {
    encoding.flow == Flow::FarReturn && encoding.bytes().ends_with(&[0x0f, 0x01, 0xca])
}

/// A PSB+ that says where the path is.
fn psb_plus(address: Address, mode: Mode) -> Vec<u8> {
    const PSBEND: [u8; 2] = [EXTENDED, extended::PSBEND];
    [PSB.as_slice(), &mode_packet(mode), &[FULL_FUP], &address.0.to_le_bytes(), &PSBEND].concat()
}

fn mode_packet(mode: Mode) -> [u8; 2] {
    // The payload's bits are those of the code segment.
    const CS_L: u8 = 1;
    const CS_D: u8 = 2;
    match mode {
        Mode::Bits16 => [MODE, 0],
        Mode::Bits32 => [MODE, CS_D],
        Mode::Bits64 => [MODE, CS_L],
    }
}

/// Whether the PSB+ with which a period begins has a MODE.Exec.
fn psb_plus_has_mode(period: &[u8]) -> bool {
    let mut reader = PacketReader::new(period, 0);
    loop {
        match reader.read() {
            Ok(Packet::ModeExec { .. }) => return true,
            Ok(Packet::PsbEnd | Packet::Ovf) | Err(_) => return false,
            Ok(_) => {}
        }
    }
}

/// The length that libipt finds for an instruction, if it takes that for no branch.
fn measure(encoding: &Encoding) -> Option<usize> {
    let packets = [psb_plus(Address(0), encoding.mode), vec![TIP_PGD]].concat();
    ffi::first_instruction(&packets, &|address, buffer| {
        let rest = encoding.bytes().get(address.0 as usize..).unwrap_or_default();
        let length = rest.len().min(buffer.len());
        buffer[..length].copy_from_slice(&rest[..length]);
        length
    })
}
