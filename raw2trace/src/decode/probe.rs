//! Tries whether some code could have made a stretch of packets.

use ptrec_raw::packet::{PSB, find_psb};
use ptrec_raw::{SpaceId, StreamOffset, Ticks};
use ptrec_trace::{Address, Flow, GapCause};

use super::PacketClock;
use super::code::{Code, Scope};
use super::places::Place;
use super::scan::{Cursor, GuestContext, MarkKind, StopKind, Tokens, window};
use crate::source::{Piece, Source};

/// Other code hardly ever explains this many blocks.
const TRIED_BLOCKS: usize = 200;

/// A point at which control is at a known address in another machine or privilege than before, or resumes.
pub struct Arrival {
    pub cursor: Cursor,
    pub is_kernel: bool,
    pub guest: Option<GuestContext>,
    place: Place,
}

pub struct Prober<'s> {
    code: Code<'s>,
    tokens: Tokens,
}

impl<'s> Prober<'s> {
    pub fn new(source: &'s Source) -> Self {
        Self { code: Code::new(source), tokens: Tokens::default() }
    }

    /// Visits each arrival, with the offset of its segment.
    pub fn visit(&mut self, piece: &Piece, mut visit: impl FnMut(&mut Self, StreamOffset, Arrival)) {
        if self.code.is_full() {
            *self = Self::new(self.code.source);
        }
        let bytes = piece.bytes.as_slice();
        let (mut start, mut guest) = (find_psb(bytes).unwrap_or(bytes.len()), None);
        while start < piece.length {
            let end =
                find_psb(&bytes[start + PSB.len()..]).map_or(bytes.len(), |next| start + PSB.len() + next);
            self.tokens.scan(bytes, start..end, &mut self.code.places, &mut PacketClock::default(), true);
            for arrival in self.arrivals(&mut guest) {
                visit(self, StreamOffset(piece.offset.0.saturating_add(start as u64)), arrival);
            }
            start = end;
        }
    }

    fn arrivals(&self, guest: &mut Option<GuestContext>) -> Vec<Arrival> {
        let (mut marks, mut stops) = (self.tokens.marks.iter().peekable(), self.tokens.stops.iter());
        let (mut arrivals, mut before) = (Vec::new(), None);
        for (target, index) in self.tokens.targets.iter().zip(1..) {
            let cursor = Cursor { outcome: target.outcome, target: index };
            while let Some(mark) = marks.next_if(|mark| mark.progress < cursor.progress()) {
                if let MarkKind::Guest(context) = mark.kind {
                    *guest = context;
                }
            }
            let mut place = target.place;
            if place == Place::NONE {
                before = None;
                match stops.next().map(|stop| stop.kind) {
                    Some(StopKind::Enable(to) | StopKind::Interrupt { to: Some(to), .. }) => place = to,
                    _ => continue,
                }
            }
            let is_kernel = self.code.places.address(place).is_kernel();
            if before.replace((is_kernel, guest.is_some())) != Some((is_kernel, guest.is_some())) {
                arrivals.push(Arrival { cursor, is_kernel, guest: *guest, place });
            }
        }
        arrivals
    }

    /// If a space's code fits the packets after an arrival in the segment that is being visited: the blocks for
    /// which a TIP comes just where one is needed. Outcomes prove little, because any conditional branch takes either.
    pub fn explains(&mut self, space: SpaceId, arrival: &Arrival) -> Option<Vec<Address>> {
        let generations = self.code.source.memory.generations_during(space, Ticks(0), Ticks(u64::MAX));
        self.code.enter(Scope { spaces: [space; 2], generations: [generations; 2] });
        let (mut place, mut cursor, mut returns, mut evidence) =
            (arrival.place, arrival.cursor, Vec::new(), Vec::new());
        for block in 0..TRIED_BLOCKS {
            let Some(&target) = self.tokens.targets.get(cursor.target as usize) else { break };
            let outcome = (cursor.outcome < target.outcome)
                .then(|| window(&self.tokens.outcomes, cursor.outcome) >= 0x80);
            let node = match self.code.node(place) {
                Ok(node) => node,
                // Generated code that was not kept may lie on the way.
                Err(cause) => return (cause == GapCause::UncertainCode && block > 0).then_some(evidence),
            };
            if outcome.is_none() && target.place == Place::NONE {
                break;
            }
            returns.extend(node.pushes.then_some(node.next));
            let popped = (node.flow == Flow::Return).then(|| returns.pop()).flatten();
            place = match (node.flow, outcome) {
                (Flow::Next, _) => node.next,
                (Flow::Jump | Flow::Call, _) => node.target,
                (Flow::Conditional, None) | (Flow::Return, Some(false)) => return None,
                (Flow::Conditional, Some(taken)) => {
                    cursor.outcome += 1;
                    if taken { node.target } else { node.next }
                }
                (Flow::Return, Some(true)) => {
                    cursor.outcome += 1;
                    let Some(place) = popped else { break };
                    place
                }
                // A far branch's TIP is never deferred.
                (flow, _) if super::follower::is_far(flow) => {
                    evidence.push(self.code.places.address(place));
                    return outcome.is_none().then_some(evidence);
                }
                _ if target.place == Place::NONE => break,
                _ if self.code.places.address(target.place).is_kernel() != arrival.is_kernel => return None,
                _ => {
                    cursor.target += 1;
                    evidence.extend(outcome.is_none().then(|| self.code.places.address(place)));
                    target.place
                }
            };
        }
        Some(evidence)
    }
}
