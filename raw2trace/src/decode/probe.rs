//! Tries whether some code could have made the packets that follow an address.
//!
//! This is a small walker that builds no path. The survey of guests uses it to choose among candidates' code.

use ptrec_raw::{SpaceId, StreamOffset, Ticks};
use ptrec_trace::{Address, Flow, GapCause};

use super::body::Bodies;
use super::cache::{BlockCache, CodeScope, TABLE_LIMIT};
use super::ips::IpId;
use super::scan::{AnnotationKind, Cursor, FlowEventKind, GuestContext, GuestPackets, ScannedPeriod};
use super::tnt::is_taken;
use crate::memory::{KernelSymbols, Memory};
use crate::source::{Batch, PacketClock};

/// How far a candidate is followed. The wrong code hardly ever explains this many blocks.
const TRIED_BLOCKS: usize = 200;

/// A point at which the path is at a known address, after a flow event or a change of machine or privilege.
pub struct Arrival {
    pub cursor: Cursor,
    pub is_kernel: bool,
    pub guest: Option<GuestContext>,
    ip: IpId,
}

pub struct Prober<'s> {
    memory: &'s Memory,
    host_kernel: &'s KernelSymbols,
    cache: BlockCache<'s>,
    scanned: ScannedPeriod,
}

impl<'s> Prober<'s> {
    pub fn new(memory: &'s Memory, host_kernel: &'s KernelSymbols) -> Self {
        let cache = BlockCache::new(memory, host_kernel, Bodies::new(0));
        Self { memory, host_kernel, cache, scanned: ScannedPeriod::default() }
    }

    /// Visits each arrival, with the offset of its period.
    pub fn visit(&mut self, batch: &Batch, mut visit: impl FnMut(&mut Self, StreamOffset, Arrival)) {
        if self.cache.size() > TABLE_LIMIT {
            *self = Self::new(self.memory, self.host_kernel);
        }
        let mut guest = None;
        for period in batch.periods() {
            let offset = StreamOffset(batch.offset.0.saturating_add(period.start as u64));
            let mut clock = PacketClock::default();
            self.scanned.scan(&batch.bytes, period, &mut self.cache.ips, &mut clock, GuestPackets::Keep);
            for arrival in self.arrivals(&mut guest) {
                visit(self, offset, arrival);
            }
        }
    }

    /// The arrivals of the scanned period. `guest` is the one that runs at its start, and then at its end.
    fn arrivals(&self, guest: &mut Option<GuestContext>) -> Vec<Arrival> {
        let mut annotations = self.scanned.annotations.iter().peekable();
        let mut flow_events = self.scanned.flow_events.iter();
        let mut arrivals = Vec::new();
        // Whether the latest address was a kernel's, and whether it was a guest's.
        let mut before = None;
        for (tip, tips_used) in self.scanned.tips.iter().zip(1..) {
            let cursor = Cursor { tnt: tip.tnt, tip: tips_used };
            while let Some(annotation) = annotations.next_if(|it| it.progress < cursor.progress()) {
                if let AnnotationKind::Guest(context) = annotation.kind {
                    *guest = context;
                }
            }
            let mut ip = tip.ip;
            if ip == IpId::NONE {
                before = None;
                match flow_events.next().map(|event| event.kind) {
                    Some(FlowEventKind::Enable(to) | FlowEventKind::Async { to: Some(to), .. }) => ip = to,
                    _ => continue,
                }
            }
            let is_kernel = self.cache.ips.address(ip).is_kernel();
            let now = (is_kernel, guest.is_some());
            if before.replace(now) != Some(now) {
                arrivals.push(Arrival { cursor, is_kernel, guest: *guest, ip });
            }
        }
        arrivals
    }

    /// Follows a space's code from an arrival in the period that is being visited. `None` if it contradicts the
    /// packets.
    ///
    /// Otherwise gives the evidence: the blocks for which a TIP comes just where one is needed. TNT bits prove little,
    /// because any conditional branch accepts either value.
    pub fn explains(&mut self, space: SpaceId, arrival: &Arrival) -> Option<Vec<Address>> {
        let generations = self.memory.generations_during(space, Ticks(0), Ticks(u64::MAX));
        self.cache.enter(CodeScope { spaces: [space; 2], generations: [generations; 2] });
        let Arrival { mut ip, mut cursor, .. } = *arrival;
        let mut returns = Vec::new();
        let mut evidence = Vec::new();
        for block in 0..TRIED_BLOCKS {
            let Some(&tip) = self.scanned.tips.get(cursor.tip as usize) else { break };
            let bit = (cursor.tnt < tip.tnt).then(|| is_taken(&self.scanned.tnt_bits, cursor.tnt));
            let node = match self.cache.node(ip) {
                Ok(node) => node,
                // Generated code that was not kept may lie on the way.
                Err(cause) => return (cause == GapCause::UncertainCode && block > 0).then_some(evidence),
            };
            if bit.is_none() && tip.ip == IpId::NONE {
                break;
            }
            returns.extend(node.pushes.then_some(node.next));
            let popped = (node.flow == Flow::Return).then(|| returns.pop()).flatten();
            ip = match (node.flow, bit) {
                (Flow::Next, _) => node.next,
                (Flow::Jump | Flow::Call, _) => node.target,
                (Flow::Conditional, None) | (Flow::Return, Some(false)) => return None,
                (Flow::Conditional, Some(taken)) => {
                    cursor.tnt += 1;
                    if taken { node.target } else { node.next }
                }
                (Flow::Return, Some(true)) => {
                    cursor.tnt += 1;
                    let Some(ip) = popped else { break };
                    ip
                }
                // A far branch's TIP is never deferred.
                _ if node.is_far() => {
                    evidence.push(self.cache.ips.address(ip));
                    return bit.is_none().then_some(evidence);
                }
                _ if tip.ip == IpId::NONE => break,
                _ if self.cache.ips.address(tip.ip).is_kernel() != arrival.is_kernel => return None,
                _ => {
                    cursor.tip += 1;
                    evidence.extend(bit.is_none().then(|| self.cache.ips.address(ip)));
                    tip.ip
                }
            };
        }
        Some(evidence)
    }
}
