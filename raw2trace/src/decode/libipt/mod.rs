//! Lets libipt find the path. Our scan of the packets only places events and times along it.

mod ffi;

use std::cell::Cell;

use ptrec_raw::packet::{PSB, Packet, PacketReader};
use ptrec_raw::{Address, Generation, SpaceId};
use ptrec_trace::{Encoding, Flow, GapCause, Mode, Transaction};

use self::ffi::{BlockDecoder, Found, Halt, SectionId, Sections};
use super::code::{Node, Scope};
use super::follower::Follower;
use super::memo::ReturnStack;
use super::path::NoteKind;
use super::places::Place;
use super::scan::{Cursor, StopKind, window};
use super::walk::Circling;
use super::{FULL_FUP, TIP_PGD};
use crate::memory::Generations;

/// libipt's list of sections takes quadratic time to fill.
const MOST_SECTIONS: usize = 64;
/// Handing the sections to the decoder of a shorter segment costs more than it gains.
const SHORTEST_MAPPED_SEGMENT: usize = 1024;
/// The length of [`header`].
const HEADER_LENGTH: usize = 29;

/// What one worker keeps of libipt from segment to segment.
#[derive(Default)]
pub struct Libipt {
    sections: Sections,
    mapped: Option<([SpaceId; 2], Vec<SectionId>)>,
}

impl Libipt {
    /// Walks a segment, which is at `offset` in its piece and whose tokens the follower holds.
    pub fn walk(&mut self, follower: &mut Follower, segment: &[u8], offset: usize) {
        let Some((&last, before)) = follower.tokens.stops.split_last() else { return };
        let is_on = before.last().is_some_and(|stop| {
            matches!(
                stop.kind,
                StopKind::Enable(_) | StopKind::Interrupt { to: Some(_), .. } | StopKind::Transaction(..)
            )
        });
        // libipt cannot be told to stop at an address, except by the packets for an interrupt there.
        let mut packets = [&[0; HEADER_LENGTH], segment].concat();
        if is_on && let StopKind::Sync(Some(address)) = last.kind {
            packets.extend(super::interruption_at(address));
        }
        let is_steady = segment.len() >= SHORTEST_MAPPED_SEGMENT
            && !follower.is_changing
            && !follower.generation_changes_before(offset + segment.len());
        let (source, scope) = (follower.code.source, Cell::new(follower.code.scope));
        if is_steady && self.mapped.as_ref().is_none_or(|mapped| mapped.0 != scope.get().spaces) {
            self.mapped = Some((scope.get().spaces, self.map(follower)));
        }
        let read = |address, buffer: &mut [u8]| {
            let (space, generations) = scope.get().at(address);
            match source.memory.copy(space, generations.first, address, buffer).0.len() {
                0 => source.memory.copy(space, generations.last, address, buffer).0.len(),
                length => length,
            }
        };
        let mapped = self.mapped.as_ref().filter(|_| is_steady).map_or(&[][..], |mapped| &mapped.1);
        let mut driver = Driver {
            follower,
            pending: None,
            mode: Mode::Bits64,
            next_stop: 0,
            aborts: false,
            circling: Circling::default(),
            returns: ReturnStack::default(),
            has_stale_returns: false,
        };
        let (mut start, mut earlier) = (HEADER_LENGTH, None);
        if !header_has_mode(segment) {
            // An overflow may take the MODE.Exec that is still to come, and libipt would then read the code as if it
            // had 16 bits. It is given the mode that our own decoder begins with.
            let psb_with_mode = [PSB.as_slice(), &mode_packet(Mode::Bits64)].concat();
            start -= psb_with_mode.len() - PSB.len();
            packets[start..][..psb_with_mode.len()].copy_from_slice(&psb_with_mode);
        }
        loop {
            let mut decoder = BlockDecoder::new(&packets[start..], source.cpu, &self.sections, mapped, &read);
            let Err(cause) = driver.run(&mut decoder, &scope) else { break };
            drop(decoder);
            // An earlier gap also explains a compressed return without its call. After an overflow the CPU writes none.
            let cause = earlier.filter(|_| cause == GapCause::Mismatch).unwrap_or(cause);
            earlier = Some(cause.clone()).filter(|cause| *cause != GapCause::Overflow);
            let Some((at, place)) = driver.recover(cause) else { return };
            // libipt begins only at a PSB, so one is made up in place of the packets that are done with.
            let mut reader = PacketReader::new(segment, at - offset);
            reader.read().ok();
            start = reader.offset;
            let (address, mode) = driver.follower.code.places.get(place);
            packets[start..][..HEADER_LENGTH].copy_from_slice(&header(address, mode));
        }
        match last.kind {
            StopKind::Overflow => follower.lose(GapCause::Overflow),
            kind => follower.end_segment(kind),
        }
    }

    /// libipt is much faster on files than through a callback, so it gets the largest that never change.
    fn map(&mut self, follower: &Follower) -> Vec<SectionId> {
        let (memory, spaces) = (&follower.code.source.memory, follower.code.scope.spaces);
        let stretches = spaces.into_iter().flat_map(|space| memory.stretches(space, Generation(0)));
        let mut constant =
            Vec::from_iter(stretches.filter(|it| it.generations == Generations::ALL && it.file.is_some()));
        constant.sort_by_key(|it| std::cmp::Reverse(it.bytes.len()));
        constant
            .iter()
            .take(MOST_SECTIONS)
            .filter_map(|it| {
                self.sections.add(it.file?.0.file()?, it.file?.1, it.bytes.len() as u64, it.address)
            })
            .collect()
    }
}

struct Driver<'d, 'a, 's> {
    follower: &'d mut Follower<'a, 's>,
    /// The block at the follower's place, and how many of its instructions libipt has given.
    pending: Option<(Node, usize)>,
    mode: Mode,
    next_stop: usize,
    aborts: bool,
    circling: Circling,
    /// The CPU's stack, which every return pops. libipt pops its own only at compressed ones.
    returns: ReturnStack,
    has_stale_returns: bool,
}

impl Driver<'_, '_, '_> {
    fn run(&mut self, decoder: &mut BlockDecoder, scope: &Cell<Scope>) -> Result<(), GapCause> {
        loop {
            // While the code changes, libipt must read the version for the packet after the pending block's.
            if self.follower.is_changing {
                let cursor = self.follower.cursor;
                self.follower.cursor.outcome += u32::from(
                    self.pending
                        .is_some_and(|(node, given)| given == self.length(&node) && needs_packet(&node)),
                );
                self.follower.narrow_scope();
                self.follower.cursor = cursor;
            }
            scope.set(self.follower.code.scope);
            match decoder.next() {
                Ok(found) if self.take(found)? => {}
                Ok(_) => return Ok(()),
                Err(Halt::End) => return self.settle_unknown(),
                Err(halt) => {
                    // Control ran off the end of what can be read.
                    if let (Halt::NoCode | Halt::BadInstruction, Some((node, length))) = (halt, self.pending)
                        && let part @ Node { flow: Flow::Next, .. } = self.part(node, length)
                    {
                        self.arrive(self.follower.code.places.address(part.next))?;
                    }
                    self.settle_unknown()?;
                    return Err(match halt {
                        Halt::NoCode => GapCause::MissingCode,
                        Halt::BadInstruction => GapCause::InvalidInstruction,
                        Halt::BadPacket => GapCause::BadPacket,
                        Halt::End | Halt::Mismatch => self.lost_deferred_tip().unwrap_or(GapCause::Mismatch),
                    });
                }
            }
        }
    }

    /// libipt sees a contradiction where a TNT came out and the TIP that was deferred behind it did not.
    /// If that is the case at the current block, gives the cause of the loss.
    fn lost_deferred_tip(&mut self) -> Option<GapCause> {
        let cursor = self.follower.cursor;
        let next_stop = *self.follower.tokens.stops.get(self.next_stop)?;
        let has_only_outcomes_left =
            next_stop.cursor.target == cursor.target && cursor.outcome < next_stop.cursor.outcome;
        if self.follower.place == Place::NONE || !has_only_outcomes_left {
            return None;
        }
        let node = self.follower.node().ok()?;
        match next_stop.kind {
            _ if !needs_packet(&node) || matches!(node.flow, Flow::Conditional | Flow::Return) => None,
            StopKind::Overflow => Some(GapCause::Overflow),
            StopKind::End => Some(GapCause::CutShort),
            _ => None,
        }
    }

    /// Marks a gap, and skips to the next stop that says where the path is. Gives its offset and that place.
    fn recover(&mut self, cause: GapCause) -> Option<(usize, Place)> {
        self.follower.lose(cause);
        (self.pending, self.aborts, self.circling) = Default::default();
        let leads_to = |kind| match kind {
            StopKind::Enable(place) | StopKind::Interrupt { to: Some(place), .. } => Some(place),
            _ => None,
        };
        let index = self.find_stop(|kind| leads_to(kind).is_some())?;
        let stop = self.follower.tokens.stops[index];
        let place = leads_to(stop.kind)?;
        self.follower.catch_up(stop.offset);
        self.pass_stop(index);
        self.follower.enable(place, self.follower.cursor.progress());
        Some((stop.offset, place))
    }

    /// Gives whether the segment goes on.
    fn take(&mut self, found: Found) -> Result<bool, GapCause> {
        match found {
            Found::Block { address, instructions, mode } => {
                self.mode = mode;
                self.add(address, instructions)?;
            }
            Found::Unreadable(address) => self.arrive(address)?,
            Found::Mode(mode) => self.mode = mode,
            Found::Enabled(_) | Found::Overflow(_) | Found::Other => self.resume(found)?,
            Found::Disabled(to) => {
                let (node, length) = self.pending.take().ok_or(GapCause::Mismatch)?;
                let node = self.part(node, length);
                self.follower.disable(&node, to);
                self.reach_stop(|kind| matches!(kind, StopKind::Disable(_)));
            }
            Found::Interrupt { from, to } => {
                self.arrive(from)?;
                let Some(stop) = self.find_stop(|kind| matches!(kind, StopKind::Interrupt { .. })) else {
                    return Ok(false);
                };
                let to = to.map(|to| self.follower.code.places.at(to, self.mode));
                self.follower.catch_up(self.follower.tokens.stops[stop].offset);
                self.follower.interrupt(to, std::mem::take(&mut self.aborts), stop);
                self.pass_stop(stop);
            }
            Found::Transaction { aborted: true, .. } => self.aborts = true,
            Found::Transaction { at: Some(at), speculative, .. } => {
                self.arrive(at)?;
                self.follower.path.note(NoteKind::Transaction(if speculative {
                    Transaction::Begin
                } else {
                    Transaction::Commit
                }));
                self.reach_stop(|kind| matches!(kind, StopKind::Transaction(..)));
            }
            Found::Transaction { .. } => {}
        }
        Ok(true)
    }

    fn resume(&mut self, found: Found) -> Result<(), GapCause> {
        let at = match found {
            Found::Enabled(at) => Some(at),
            Found::Overflow(at) => {
                self.settle_unknown()?;
                self.follower.lose(GapCause::Overflow);
                self.reach_stop(|kind| kind == StopKind::Overflow);
                let next = self.follower.tokens.stops.get(self.next_stop);
                at.filter(|_| next.is_none_or(|stop| stop.kind != StopKind::Sync(None)))
            }
            _ => None,
        };
        at.into_iter().for_each(|at| self.enable(at));
        Ok(())
    }

    fn enable(&mut self, at: Address) {
        let stops = &self.follower.tokens.stops;
        let place = match stops.get(self.next_stop).map(|stop| (stop.kind, stop.offset)) {
            Some((StopKind::Enable(place), offset)) if self.follower.code.places.address(place) == at => {
                self.follower.catch_up(offset);
                self.pass_stop(self.next_stop);
                place
            }
            _ => self.follower.code.places.at(at, self.mode),
        };
        self.follower.enable(place, self.follower.cursor.progress());
    }

    fn find_stop(&self, wanted: impl Fn(StopKind) -> bool) -> Option<usize> {
        (self.next_stop..self.follower.tokens.stops.len())
            .find(|stop| wanted(self.follower.tokens.stops[*stop].kind))
    }

    fn reach_stop(&mut self, wanted: impl Fn(StopKind) -> bool) {
        self.find_stop(wanted).into_iter().for_each(|stop| self.pass_stop(stop));
    }

    fn pass_stop(&mut self, stop: usize) {
        let cursor = self.follower.tokens.stops[stop].cursor;
        (self.follower.cursor, self.next_stop) = (Cursor { target: cursor.target + 1, ..cursor }, stop + 1);
    }

    fn length(&self, node: &Node) -> usize {
        self.follower.code.block(node.block).encodings.len()
    }

    fn part(&mut self, node: Node, length: usize) -> Node {
        if length < self.length(&node) { self.follower.code.prefix(node.block, length) } else { node }
    }

    /// Adds instructions, which libipt may cut into blocks elsewhere than we do.
    fn add(&mut self, mut address: Address, mut instructions: usize) -> Result<(), GapCause> {
        while instructions > 0 {
            let (node, given) = match self.pending {
                Some((node, given)) if given < self.length(&node) => {
                    let next =
                        self.follower.code.block(node.block).instructions().nth(given).map(|(at, _)| at);
                    (node, if next == Some(address) { given } else { return Err(GapCause::Mismatch) })
                }
                _ => {
                    self.arrive(address)?;
                    if self.circling.detect(self.follower.place, self.follower.cursor) {
                        return Err(GapCause::Mismatch);
                    }
                    let node = self.follower.node()?;
                    let block = self.follower.code.block(node.block);
                    if is_misread(&block.encodings[0]) || is_fred_return(block.last()) {
                        return Err(GapCause::InvalidInstruction);
                    }
                    (node, 0)
                }
            };
            let more = instructions.min(self.length(&node) - given);
            self.pending = Some((node, given + more));
            (address, instructions) = (self.follower.code.block(node.block).end, instructions - more);
        }
        Ok(())
    }

    /// Control is at `address`, which tells how the pending block ended.
    fn arrive(&mut self, address: Address) -> Result<(), GapCause> {
        let Some((node, length)) = self.pending.take() else {
            if self.follower.address() != Some(address) || self.next_stop == 0 {
                self.enable(address);
            }
            return Ok(());
        };
        let (node, place) = (self.part(node, length), self.follower.code.places.at(address, self.mode));
        let outcomes = self.follower.cursor.outcome;
        let (outcome, _) = self.use_packet(&node);
        if node.pushes {
            self.returns.push(node.next);
        } else if node.flow == Flow::Return {
            let (is_compressed, popped) = (self.follower.cursor.outcome > outcomes, self.returns.pop());
            self.has_stale_returns |= !is_compressed && popped.is_some();
            if is_compressed && self.has_stale_returns && popped.is_some_and(|popped| popped != place) {
                return Err(GapCause::Unsupported(super::STALE_RETURNS.to_owned()));
            }
        }
        let taken = match node.flow {
            // The addresses cannot show whether a branch to the next instruction was taken.
            Flow::Conditional if node.next == node.target => outcome,
            Flow::Conditional if place == node.next || place == node.target => place == node.target,
            Flow::Next if place == node.next => false,
            Flow::Jump | Flow::Call if place == node.target => true,
            Flow::Conditional | Flow::Next | Flow::Jump | Flow::Call => return Err(GapCause::Mismatch),
            _ => true,
        };
        self.follower.step(&node, taken, place);
        if self.follower.path.is_between_runs() {
            self.follower.pass_marks();
        }
        Ok(())
    }

    /// Moves our cursor past the packet for a block. Gives the next outcome, and whether there was such a packet.
    fn use_packet(&mut self, node: &Node) -> (bool, bool) {
        let Follower { tokens, cursor, .. } = &mut *self.follower;
        let Some(target) = tokens.targets.get(cursor.target as usize) else { return (false, false) };
        let (outcome, before) = (window(&tokens.outcomes, cursor.outcome) >= 0x80, *cursor);
        match node.flow {
            Flow::Conditional | Flow::Return if cursor.outcome < target.outcome => cursor.outcome += 1,
            Flow::Conditional => {}
            _ => cursor.target += u32::from(needs_packet(node) && target.place != Place::NONE),
        }
        (outcome, *cursor != before)
    }

    /// libipt gives a block without saying where it went if the packets end or overflow next.
    /// It counts if its own packet came, and what libipt supposes beyond the last packet does not.
    fn settle_unknown(&mut self) -> Result<(), GapCause> {
        let Some((node, length)) = self.pending.take() else { return Ok(()) };
        if length < self.length(&node) {
            return Ok(());
        }
        let before = self.follower.cursor;
        let (outcome, true) = self.use_packet(&node) else { return Ok(()) };
        let next = match node.flow {
            Flow::Conditional if outcome => Some(node.target),
            Flow::Conditional => Some(node.next),
            Flow::Return if self.follower.cursor.outcome > before.outcome => self.returns.pop(),
            _ => Some(self.follower.tokens.targets[before.target as usize].place),
        };
        // A compressed return whose call is unknown leaves the path at that return.
        if let Some(next) = next {
            self.follower.step(&node, outcome || node.flow != Flow::Conditional, next);
        }
        Ok(())
    }
}

/// libipt gives a wrong length to many instructions that are newer than it is, and would lose step.
fn is_misread(encoding: &Encoding) -> bool {
    encoding.unknown && measure(encoding) != Some(encoding.bytes().len())
}

/// libipt takes `erets` and `eretu` for `clac`, and runs on past them.
fn is_fred_return(encoding: &Encoding) -> bool {
    encoding.flow == Flow::FarReturn && encoding.bytes().ends_with(&[0x0f, 0x01, 0xca])
}

fn needs_packet(node: &Node) -> bool {
    !matches!(node.flow, Flow::Next | Flow::Jump | Flow::Call)
}

/// A PSB+ that says where the path is.
fn header(address: Address, mode: Mode) -> Vec<u8> {
    const PSBEND: [u8; 2] = [0x02, 0x23];
    [PSB.as_slice(), &mode_packet(mode), &[FULL_FUP], &address.0.to_le_bytes(), &PSBEND].concat()
}

fn mode_packet(mode: Mode) -> [u8; 2] {
    [0x99, [0, 2, 1][mode as usize]]
}

/// Whether the PSB+ with which a segment begins has a MODE.Exec.
fn header_has_mode(segment: &[u8]) -> bool {
    let mut reader = PacketReader::new(segment, 0);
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
    let packets = [header(Address(0), encoding.mode), vec![TIP_PGD]].concat();
    ffi::first_instruction(&packets, &|address, buffer| {
        let rest = encoding.bytes().get(address.0 as usize..).unwrap_or_default();
        let length = rest.len().min(buffer.len());
        buffer[..length].copy_from_slice(&rest[..length]);
        length
    })
}
