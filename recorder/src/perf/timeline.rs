//! Turns one thread's perf records into the events of its stream.

use ptrec_raw::{Event, EventKind, GapCause, Generation, SpaceId, StreamOffset, Ticks};

use super::{AuxFlags, SyscallSample};

#[derive(Default)]
pub struct Timeline {
    pub events: Vec<Event>,
    /// Where the PT unit last stopped.
    position: u64,
    latest: Ticks,
    /// The kernel reports a switch just before it stops the unit, so the event waits for that position.
    leaving: Option<(Ticks, bool)>,
    in_syscall: bool,
    /// Whether the next syscall's entry may have been lost.
    lost_events: bool,
    last_gap: Option<u64>,
    /// The result of an exec arrives before the supervisor has seen the new program, and belongs after it.
    pub in_exec: bool,
}

impl Timeline {
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Adds an event that happened while the unit stood still.
    pub fn anchored(&mut self, time: Ticks, kind: EventKind) {
        self.finish_leaving();
        self.push(Some(StreamOffset(self.position)), time, kind);
    }

    /// Adds an event that happened while the unit ran.
    pub fn floating(&mut self, time: Ticks, kind: EventKind) {
        self.finish_leaving();
        self.push(None, time, kind);
    }

    fn push(&mut self, anchor: Option<StreamOffset>, time: Ticks, kind: EventKind) {
        self.latest = self.latest.max(time);
        self.events.push(Event { anchor, time: self.latest, kind });
    }

    pub fn switch_out(&mut self, time: Ticks, preempted: bool) {
        self.finish_leaving();
        self.leaving = Some((time, preempted));
    }

    fn finish_leaving(&mut self) {
        if let Some((time, preempted)) = self.leaving.take() {
            self.push(Some(StreamOffset(self.position)), time, EventKind::SwitchOut { preempted });
        }
    }

    pub fn reach(&mut self, position: u64) {
        self.position = self.position.max(position);
    }

    pub fn unit_stopped(&mut self, time: Ticks, position: u64, flags: AuxFlags) {
        self.reach(position);
        self.finish_leaving();
        if flags.partial {
            self.gap(time, GapCause::Virtualization);
        } else if flags.truncated {
            self.gap(time, GapCause::BufferFull);
        }
    }

    /// Marks a loss, unless no packet has come since the last one.
    pub fn gap(&mut self, time: Ticks, cause: GapCause) {
        if self.last_gap.replace(self.position) != Some(self.position) {
            self.anchored(time, EventKind::Gap { cause, address: None });
        }
    }

    pub fn events_lost(&mut self, time: Ticks) {
        (self.in_syscall, self.lost_events) = (false, true);
        self.floating(time, EventKind::EventsLost);
    }

    pub fn syscall_entry(
        &mut self,
        time: Ticks,
        SyscallSample { abi, number, arguments, next }: SyscallSample,
    ) {
        (self.in_syscall, self.lost_events) = (true, false);
        self.floating(time, EventKind::Syscall { abi, number: number as u32, arguments, next });
    }

    pub fn syscall_exit(&mut self, time: Ticks, call: SyscallSample, result: i64) {
        // A syscall that seccomp refuses has no entry.
        if !self.in_syscall && !self.lost_events {
            self.syscall_entry(time, call);
        }
        if !self.in_exec && std::mem::take(&mut self.in_syscall) {
            self.floating(time, EventKind::SyscallResult(result));
        }
    }

    pub fn exec_ended(&mut self, time: Ticks, path: &[u8], space: SpaceId) {
        self.in_exec = false;
        self.anchored(time, EventKind::Exec { path: path.to_vec() });
        self.anchored(time, EventKind::Generation { space, generation: Generation(0) });
        if std::mem::take(&mut self.in_syscall) {
            self.floating(time, EventKind::SyscallResult(0));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WHOLE: AuxFlags = AuxFlags { truncated: false, partial: false };

    fn described(timeline: Timeline) -> Vec<(Option<u64>, EventKind)> {
        timeline.events.into_iter().map(|event| (event.anchor.map(|anchor| anchor.0), event.kind)).collect()
    }

    #[test]
    fn a_switch_is_anchored_where_the_unit_then_stops() {
        let mut timeline = Timeline::default();
        timeline.switch_out(Ticks(1), true);
        timeline.unit_stopped(Ticks(2), 500, WHOLE);
        assert_eq!(described(timeline), [(Some(500), EventKind::SwitchOut { preempted: true })]);
    }

    #[test]
    fn a_stream_that_vmx_keeps_empty_has_one_gap_with_that_cause() {
        let mut timeline = Timeline::default();
        for time in 1..4 {
            timeline.unit_stopped(Ticks(time), 0, AuxFlags { partial: true, ..WHOLE });
        }
        assert_eq!(
            described(timeline),
            [(Some(0), EventKind::Gap { cause: GapCause::Virtualization, address: None })]
        );
    }
}
