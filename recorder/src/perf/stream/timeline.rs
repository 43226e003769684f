//! The events of one stream, and where among its packets each belongs.
//!
//! perf's records have times and PT's packets have offsets, and the timing packets relate the two only roughly. So an
//! event is *anchored* to an offset wherever that is known, and the converter then places it exactly.
//!
//! The offset is known while the unit stands still: it is the end of the latest `PERF_RECORD_AUX`. A thread's unit
//! stands still whenever the thread is off its CPU. That covers context switches, and all that the supervisor sees at a
//! ptrace stop, such as signals and execs. A syscall happens while the unit runs, so its events are *floating*: they
//! have only a time and their order.
//!
//! | Records, in the ring's order | Events |
//! |---|---|
//! | `SWITCH` (in) | `SwitchIn`, anchored at 0 |
//! | `SAMPLE` (`sys_enter`) | `Syscall`, floating |
//! | `SWITCH` (out) | none yet, because the unit still runs |
//! | `AUX`, ending at 500 | `SwitchOut`, anchored at 500 |

use ptrec_raw::perf::AuxFlags;
use ptrec_raw::{Event, EventKind, GapCause, Generation, SpaceId, StreamOffset, Ticks};

use crate::perf::events::SyscallSample;

/// A switch away from the thread that has been reported, and is not yet anchored.
struct PendingSwitchOut {
    time: Ticks,
    preempted: bool,
}

/// Whether the thread is in a syscall, as far as the samples tell.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum SyscallPairing {
    #[default]
    Outside,
    /// An entry has been added, and waits for its result.
    Inside,
    /// Records were lost since the last entry, so an exit may belong to an entry that was among them.
    Unknown,
}

#[derive(Default)]
pub struct StreamTimeline {
    events: Vec<Event>,
    /// Where the unit last stopped.
    offset: StreamOffset,
    /// The time of the latest event. Converted times and our own readings can disagree a little, and a stream's times
    /// must never go back.
    latest: Ticks,
    pending_switch_out: Option<PendingSwitchOut>,
    syscall: SyscallPairing,
    last_gap: Option<StreamOffset>,
    /// The result of an exec arrives before the supervisor has seen the new program, and belongs after it.
    in_exec: bool,
}

impl StreamTimeline {
    /// Where the unit last stopped.
    pub(super) fn offset(&self) -> StreamOffset {
        self.offset
    }

    /// The events that have not been taken yet.
    pub(super) fn events(&self) -> &[Event] {
        &self.events
    }

    pub(super) fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    /// Adds an event that happened while the unit stood still.
    pub fn anchored(&mut self, time: Ticks, kind: EventKind) {
        self.anchor_switch_out();
        self.push(Some(self.offset), time, kind);
    }

    /// Adds an event that happened while the unit ran.
    fn floating(&mut self, time: Ticks, kind: EventKind) {
        self.anchor_switch_out();
        self.push(None, time, kind);
    }

    fn push(&mut self, anchor: Option<StreamOffset>, time: Ticks, kind: EventKind) {
        self.latest = self.latest.max(time);
        self.events.push(Event { anchor, time: self.latest, kind });
    }

    /// The kernel reports a switch just before it stops the unit, so the event waits for the offset of that stop. If
    /// another event comes first, the unit was not running, and the offset is already right.
    pub(super) fn switch_out(&mut self, time: Ticks, preempted: bool) {
        self.anchor_switch_out();
        self.pending_switch_out = Some(PendingSwitchOut { time, preempted });
    }

    fn anchor_switch_out(&mut self) {
        if let Some(PendingSwitchOut { time, preempted }) = self.pending_switch_out.take() {
            self.push(Some(self.offset), time, EventKind::SwitchOut { preempted });
        }
    }

    /// The unit is known to have written this far.
    pub(super) fn advance_to(&mut self, offset: StreamOffset) {
        self.offset = self.offset.max(offset);
    }

    /// Takes in a `PERF_RECORD_AUX`.
    pub(super) fn unit_stopped(&mut self, time: Ticks, end: StreamOffset, flags: AuxFlags) {
        self.advance_to(end);
        self.anchor_switch_out();
        if flags.partial {
            self.gap(time, GapCause::Virtualization);
        } else if flags.truncated {
            self.gap(time, GapCause::BufferFull);
        }
    }

    /// Marks a loss of packets, unless none has come since the last loss.
    pub fn gap(&mut self, time: Ticks, cause: GapCause) {
        if self.last_gap != Some(self.offset) {
            self.last_gap = Some(self.offset);
            self.anchored(time, EventKind::Gap { cause, address: None });
        }
    }

    /// Marks a loss of records.
    pub(super) fn events_lost(&mut self, time: Ticks) {
        self.syscall = SyscallPairing::Unknown;
        self.floating(time, EventKind::EventsLost);
    }

    /// Takes in a syscall's entry or exit.
    pub(super) fn syscall(&mut self, time: Ticks, call: &SyscallSample) {
        // A syscall that seccomp refuses has only an exit, which then stands for the entry too.
        if call.result.is_none() || self.syscall == SyscallPairing::Outside {
            self.syscall = SyscallPairing::Inside;
            self.floating(time, call.entry_event());
        }
        if let Some(result) = call.result
            && !self.in_exec
        {
            self.end_syscall(time, result);
        }
    }

    fn end_syscall(&mut self, time: Ticks, result: i64) {
        if self.syscall == SyscallPairing::Inside {
            self.syscall = SyscallPairing::Outside;
            self.floating(time, EventKind::SyscallResult(result));
        }
    }

    /// The kernel has begun to replace the thread's program.
    pub(super) fn exec_began(&mut self) {
        self.in_exec = true;
    }

    /// The supervisor has seen the new program, which runs in this address space.
    pub fn exec_ended(&mut self, time: Ticks, path: &[u8], space: SpaceId) {
        self.in_exec = false;
        self.anchored(time, EventKind::Exec { path: path.to_vec() });
        self.anchored(time, EventKind::Generation { space, generation: Generation(0) });
        self.end_syscall(time, 0);
    }
}

#[cfg(test)]
mod tests {
    use ptrec_raw::{Abi, Address};

    use super::*;

    const WHOLE: AuxFlags = AuxFlags { truncated: false, partial: false };
    const ENTRY: SyscallSample = SyscallSample {
        abi: Abi::X86_64,
        number: 59,
        arguments: [0; 6],
        next: Address(0x1002),
        result: None,
    };

    fn exit(result: i64) -> SyscallSample {
        SyscallSample { result: Some(result), ..ENTRY }
    }

    fn gap(cause: GapCause) -> EventKind {
        EventKind::Gap { cause, address: None }
    }

    /// Takes each event's anchor and kind.
    fn described(timeline: &mut StreamTimeline) -> Vec<(Option<u64>, EventKind)> {
        let events = timeline.take_events().into_iter();
        events.map(|event| (event.anchor.map(|anchor| anchor.0), event.kind)).collect()
    }

    #[test]
    fn a_switch_is_anchored_where_the_unit_then_stops() {
        let mut timeline = StreamTimeline::default();
        timeline.switch_out(Ticks(1), true);
        timeline.unit_stopped(Ticks(2), StreamOffset(500), WHOLE);
        assert_eq!(described(&mut timeline), [(Some(500), EventKind::SwitchOut { preempted: true })]);
    }

    #[test]
    fn a_switch_without_a_stop_is_anchored_by_the_next_event() {
        let mut timeline = StreamTimeline::default();
        timeline.advance_to(StreamOffset(70));
        timeline.switch_out(Ticks(1), false);
        timeline.anchored(Ticks(2), EventKind::SwitchIn { cpu: 1 });
        assert_eq!(
            described(&mut timeline),
            [
                (Some(70), EventKind::SwitchOut { preempted: false }),
                (Some(70), EventKind::SwitchIn { cpu: 1 })
            ]
        );
    }

    #[test]
    fn a_stream_that_vmx_keeps_empty_has_one_gap_with_that_cause() {
        let mut timeline = StreamTimeline::default();
        for time in 1..4 {
            timeline.unit_stopped(Ticks(time), StreamOffset(0), AuxFlags { partial: true, ..WHOLE });
        }
        assert_eq!(described(&mut timeline), [(Some(0), gap(GapCause::Virtualization))]);
    }

    #[test]
    fn each_truncation_after_new_packets_is_one_gap() {
        let mut timeline = StreamTimeline::default();
        for end in [100, 200] {
            timeline.unit_stopped(Ticks(1), StreamOffset(end), AuxFlags { truncated: true, ..WHOLE });
            // The drain that restarts the unit marks the same loss.
            timeline.gap(Ticks(2), GapCause::BufferFull);
        }
        let full = gap(GapCause::BufferFull);
        assert_eq!(described(&mut timeline), [(Some(100), full.clone()), (Some(200), full)]);
    }

    #[test]
    fn neither_time_nor_offset_goes_back() {
        let mut timeline = StreamTimeline::default();
        timeline.advance_to(StreamOffset(90));
        timeline.anchored(Ticks(20), EventKind::SwitchIn { cpu: 0 });
        timeline.advance_to(StreamOffset(80));
        timeline.anchored(Ticks(10), EventKind::Exit);
        let last = timeline.events().last().unwrap();
        assert_eq!((last.time, last.anchor), (Ticks(20), Some(StreamOffset(90))));
    }

    #[test]
    fn a_syscall_has_one_entry_whether_or_not_seccomp_refused_it() {
        for samples in [&[ENTRY, exit(-1)][..], &[exit(-1)]] {
            let mut timeline = StreamTimeline::default();
            for sample in samples {
                timeline.syscall(Ticks(1), sample);
            }
            let expected = [(None, ENTRY.entry_event()), (None, EventKind::SyscallResult(-1))];
            assert_eq!(described(&mut timeline), expected);
        }
    }

    #[test]
    fn an_exit_after_lost_records_is_not_paired_with_an_earlier_entry() {
        let mut timeline = StreamTimeline::default();
        timeline.syscall(Ticks(1), &ENTRY);
        timeline.events_lost(Ticks(2));
        timeline.syscall(Ticks(3), &exit(7));
        assert_eq!(described(&mut timeline), [(None, ENTRY.entry_event()), (None, EventKind::EventsLost)]);
    }

    #[test]
    fn the_result_of_an_exec_follows_the_new_program() {
        let mut timeline = StreamTimeline::default();
        timeline.syscall(Ticks(1), &ENTRY);
        timeline.exec_began();
        timeline.syscall(Ticks(2), &exit(0));
        timeline.unit_stopped(Ticks(3), StreamOffset(40), WHOLE);
        timeline.exec_ended(Ticks(4), b"/bin/ls", SpaceId(1));
        assert_eq!(
            described(&mut timeline),
            [
                (None, ENTRY.entry_event()),
                (Some(40), EventKind::Exec { path: b"/bin/ls".to_vec() }),
                (Some(40), EventKind::Generation { space: SpaceId(1), generation: Generation(0) }),
                (None, EventKind::SyscallResult(0)),
            ]
        );
    }
}
