//! Turns what a thread did into its packets and events.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use ptrec_raw::packet::PacketWriter;
use ptrec_raw::{Address, Event, EventKind, Generation, SpaceId, Ticks};
use rustc_hash::FxHashMap;

use super::instruction::{Effect, Retired};
use super::return_stack::ReturnStack;
use super::space::Space;
use super::wanted::Wanted;
use crate::machine;
use crate::output::StreamOutput;

const SLICE_BYTES: usize = 256 << 10;
const SLICE_EVENTS: usize = 16 << 10;
/// How much of a slow thread's past is lost if the recorder is killed.
const SLICE_AGE: Duration = Duration::from_secs(1);
/// A checkpoint is due after this many syscalls, signals or stepped instructions.
const CHECKPOINT_WORK: u32 = 2048;

/// What the next address is needed for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaiting {
    Nothing,
    IndirectTarget,
    ReturnTarget,
    /// Tracing is off.
    UserSpace,
}

pub struct Stream {
    pub packets: PacketWriter,
    pub awaiting: Awaiting,
    pub generation: Generation,
    /// How often each instruction has run since the last one that a packet shows.
    pub silent: FxHashMap<Address, u64>,
    pub returns: ReturnStack,
    /// Where the thread last stopped, while tracing is on and nothing has run since.
    paused_at: Option<Address>,
    space: SpaceId,
    /// Under `--only`, what is recorded, and the part of that which ran last.
    wanted: Option<(Wanted, Range<Address>)>,
    /// Whether the latest instruction was left out.
    pub is_outside: bool,
    time: Ticks,
    work: u32,
    events: Vec<Event>,
    /// The names that other threads have given this one, and when. Its log may not have been packed that far yet.
    new_names: VecDeque<(Ticks, Vec<u8>)>,
    slice_began: Instant,
    output: StreamOutput,
}

impl Stream {
    pub fn new(output: StreamOutput, space: &Space) -> Self {
        let mut stream = Self {
            packets: PacketWriter::default(),
            awaiting: Awaiting::UserSpace,
            generation: Generation(0),
            silent: FxHashMap::default(),
            returns: ReturnStack::default(),
            paused_at: None,
            space: space.id,
            wanted: None,
            is_outside: false,
            time: machine::now(),
            work: 0,
            events: Vec::new(),
            new_names: VecDeque::new(),
            slice_began: Instant::now(),
            output,
        };
        stream.change_space(space);
        stream
    }

    pub fn is_filtered(&self) -> bool {
        self.wanted.is_some()
    }

    pub fn wants(&mut self, address: Address) -> bool {
        self.wanted.as_mut().is_none_or(|(wanted, recent)| {
            recent.contains(&address) || wanted.range_at(address).map(|range| *recent = range).is_some()
        })
    }

    /// The thread is about to run the instruction at `address`.
    fn arrive(&mut self, address: Address) {
        match std::mem::replace(&mut self.awaiting, Awaiting::Nothing) {
            Awaiting::Nothing => {}
            Awaiting::IndirectTarget => self.packets.burst(1).tip(address),
            Awaiting::ReturnTarget => self.returns.return_to(address, &mut self.packets.burst(1)),
            Awaiting::UserSpace => self.packets.burst(1).enable(address),
        }
    }

    /// Adds one instruction, whose bytes are those of `generation` and later generations.
    pub fn retire(&mut self, instruction: Retired, generation: Generation) {
        if !self.wants(instruction.address) {
            if !std::mem::replace(&mut self.is_outside, true) {
                self.pause(instruction.address);
                self.event(self.time, EventKind::Filtered);
            }
            return;
        }
        (self.is_outside, self.work) = (false, self.work + 1);
        self.begin_code(instruction.address, generation);
        if instruction.is_silent() {
            *self.silent.entry(instruction.address).or_default() += 1;
        } else {
            self.silent.clear();
        }
        self.apply(instruction);
    }

    /// Adds an instruction's packets. The caller sees to the generation and to [`Self::silent`].
    #[inline]
    pub fn apply(&mut self, instruction: Retired) {
        if self.awaiting != Awaiting::Nothing {
            self.arrive(instruction.address);
        }
        if matches!(instruction.effect, Effect::Call | Effect::IndirectCall) {
            self.returns.call(instruction.end());
        }
        match instruction.effect {
            Effect::None | Effect::Call => {}
            Effect::Outcome(taken) => self.packets.burst(1).outcomes(taken.into(), 1),
            Effect::Indirect | Effect::IndirectCall => self.awaiting = Awaiting::IndirectTarget,
            Effect::Return => self.awaiting = Awaiting::ReturnTarget,
            Effect::LeaveUserSpace => {
                self.packets.burst(1).disable();
                self.awaiting = Awaiting::UserSpace;
            }
        }
    }

    /// The thread is about to run the instruction at `address`, whose bytes are those of `generation` and later generations.
    pub fn begin_code(&mut self, address: Address, generation: Generation) {
        self.paused_at = None;
        if generation > self.generation || self.work >= CHECKPOINT_WORK {
            self.checkpoint(address, generation);
        }
        self.arrive(address);
    }

    pub fn want_checkpoint(&mut self) {
        self.work = CHECKPOINT_WORK;
    }

    /// Lets decoding begin at the instruction that the thread is about to run, with the code of `generation` or a later one.
    fn checkpoint(&mut self, address: Address, generation: Generation) {
        if self.awaiting != Awaiting::UserSpace {
            self.arrive(address);
            if self.silent.contains_key(&address) {
                self.suspend(address);
            }
        }
        self.generation = self.generation.max(generation);
        self.synchronize((self.awaiting != Awaiting::UserSpace).then_some(address));
    }

    /// The thread has stopped before `address`. That leaves no trace unless something happens to it there.
    pub fn pause(&mut self, address: Address) {
        if self.awaiting != Awaiting::UserSpace {
            self.arrive(address);
            self.paused_at = Some(address);
        }
    }

    /// A paused thread is about to be resumed, and something may have moved it.
    pub fn go_on_at(&mut self, address: Address) {
        if let Some(paused) = self.paused_at.take_if(|paused| *paused != address) {
            self.suspend(paused);
        }
    }

    /// Adds an event to a thread that is paused or outside user space.
    pub fn event(&mut self, time: Ticks, kind: EventKind) {
        self.add_names_until(time);
        self.add_event(time, kind);
    }

    fn add_event(&mut self, time: Ticks, kind: EventKind) {
        self.advance_time(time);
        if self.is_outside && matches!(kind, EventKind::Syscall { .. } | EventKind::SyscallResult(_)) {
            return;
        }
        if let Some(address) = self.paused_at.take() {
            self.suspend(address);
        } else if self.awaiting != Awaiting::UserSpace {
            // The thread was lost while running. Its trace ends at the last packet.
            self.packets.burst(1).overflow();
            self.awaiting = Awaiting::UserSpace;
        }
        self.work += 1;
        let is_awaited = matches!(kind, EventKind::Snapshot(_));
        self.push_event(kind);
        if is_awaited {
            self.flush();
        }
    }

    /// Gives the thread a name from now on. It is added before the first later event, or by [`Self::add_new_names`].
    pub fn rename(&mut self, name: Vec<u8>) {
        self.new_names.push_back((machine::now(), name));
    }

    /// Adds the names that wait, to a thread that is paused or outside user space.
    pub fn add_new_names(&mut self) {
        self.add_names_until(Ticks(u64::MAX));
    }

    fn add_names_until(&mut self, time: Ticks) {
        while self.new_names.front().is_some_and(|(named, _)| *named <= time)
            && let Some((named, name)) = self.new_names.pop_front()
        {
            self.add_event(named, EventKind::Name(name));
        }
    }

    pub fn advance_time(&mut self, time: Ticks) {
        self.time = self.time.max(time);
    }

    /// The thread begins, or has exec'd.
    pub fn change_space(&mut self, space: &Space) {
        (self.space, self.generation) = (space.id, Generation(0));
        self.wanted = space.code.only.as_ref().map(|(_, wanted)| (wanted.clone(), Address(0)..Address(0)));
        self.synchronize(None);
    }

    /// Writes out all that has been added.
    pub fn flush(&mut self) {
        self.output.append(self.packets.take(), &self.events);
        self.events.clear();
        self.slice_began = Instant::now();
    }

    fn suspend(&mut self, address: Address) {
        self.packets.burst(1).interrupt(address);
        self.awaiting = Awaiting::UserSpace;
        if let Some(&turns) = self.silent.get(&address) {
            self.push_event(EventKind::Loop { turns });
            // Decoders do not go round, so they have not seen the calls on the way.
            self.returns.forget();
        }
        self.silent.clear();
    }

    fn synchronize(&mut self, next: Option<Address>) {
        let is_large = self.packets.buffered() >= SLICE_BYTES || self.events.len() >= SLICE_EVENTS;
        if is_large || self.slice_began.elapsed() >= SLICE_AGE {
            self.flush();
        }
        self.push_event(EventKind::Generation { space: self.space, generation: self.generation });
        self.packets.burst(1).synchronize(next);
        self.work = 0;
        self.returns.forget();
        self.silent.clear();
    }

    fn push_event(&mut self, kind: EventKind) {
        self.events.push(Event { anchor: Some(self.packets.offset()), time: self.time, kind });
    }
}
