//! The inputs of the state machine, and what each does.

use ptrec_raw::{Abi, Address, Event, Ticks};
use ptrec_trace::{Flow, Gap, MachineId, MarkerKind, Transaction};

use super::state::ThreadState;
use super::tracing::{Explanation, Resumption, Tracing};

/// Something that happened between two of a thread's instructions. A target of `None` is not traced.
pub enum ThreadInput<'a> {
    /// The path begins or resumes here.
    Enable {
        address: Address,
        follows_xbegin: bool,
    },
    /// Tracing ended at a near branch, as it does at the edge of an address filter.
    Disable,
    /// A syscall instruction ran, which ends at `after`. `infer_number` is called only if the syscall has no event.
    Syscall {
        abi: Abi,
        after: Address,
        to: Option<Address>,
        infer_number: &'a dyn Fn() -> Option<u32>,
    },
    /// Any other far branch ran, such as `int3`, `iret` or `sysret`.
    FarBranch {
        flow: Flow,
        after: Address,
        to: Option<Address>,
    },
    /// An interrupt or an exception came before the instruction at `from`.
    Async {
        from: Address,
        to: Option<Address>,
    },
    /// The same, through FRED's shared entry point, which goes on to call `handler`.
    FredEvent {
        from: Address,
        handler: Address,
    },
    /// A VM entry or exit. An `Enable` follows.
    Machine(MachineId),
    /// A time from the packets.
    Time(Ticks),
    /// An event that is anchored here.
    Event(Event),
    Transaction(Transaction),
    PtWrite(u64),
    Gap(Gap),
    /// The rest of this chunk lacks the addresses of its memory accesses. Its path is known.
    AddressesLost,
    /// The thread has no more instructions. This must be repeated, once for each chunk, until it `has_ended`.
    End,
}

impl ThreadState<'_> {
    #[inline]
    pub fn take(&mut self, input: ThreadInput) {
        match input {
            ThreadInput::Enable { address, follows_xbegin } => self.enable(Resumption {
                address,
                follows_xbegin,
                has_left_user_code: self.machine.user_exit.is_some(),
                is_kept: self.is_kept(),
            }),
            ThreadInput::Disable => {
                self.tracing = Tracing::Off { expected: None };
                self.mark_filtered();
            }
            ThreadInput::Syscall { abi, after, to, infer_number } => {
                self.turn_off_without(to, None);
                self.syscall_instruction(abi, after, to, infer_number);
            }
            ThreadInput::FarBranch { flow, after, to } => {
                self.turn_off_without(to, None);
                self.far_branch(flow, after, to);
            }
            ThreadInput::Async { from, to } => {
                self.turn_off_without(to, Some(from));
                self.async_event(from, to);
            }
            ThreadInput::FredEvent { from, handler } => self.fred_event(from, handler),
            ThreadInput::Machine(machine) => self.enter_machine(machine),
            ThreadInput::Time(ticks) => {
                self.ticks = ticks;
                self.mark_time(ticks);
            }
            ThreadInput::Event(event) => self.event(event),
            ThreadInput::Transaction(step) => self.mark(MarkerKind::Transaction(step)),
            ThreadInput::PtWrite(value) => self.mark(MarkerKind::PtWrite(value)),
            ThreadInput::Gap(gap) => self.gap(gap),
            ThreadInput::AddressesLost => self.mark(MarkerKind::Gap(Gap::addresses_lost())),
            ThreadInput::End => self.end_some(),
        }
    }

    /// A branch without a target has ended tracing.
    fn turn_off_without(&mut self, target: Option<Address>, expected: Option<Address>) {
        if target.is_none() {
            self.tracing = Tracing::Off { expected };
        }
    }

    fn enable(&mut self, resumption: Resumption) {
        if matches!(self.tracing, Tracing::Lost | Tracing::Skipped) {
            self.pass_missed_events();
        }
        let before = std::mem::replace(&mut self.tracing, Tracing::On);
        // Each batch begins with an `Enable`, also where the path just goes on.
        if before == Tracing::On {
            return;
        }
        match before.explain(resumption, self.environment.capabilities) {
            Some(Explanation::TransactionAborted) => self.mark(MarkerKind::Transaction(Transaction::Abort)),
            Some(Explanation::Filtered) => self.mark_filtered(),
            None => {}
        }
        if resumption.address.is_kernel() {
            self.resume_in_kernel(resumption.address, before);
        } else {
            self.return_to_user(resumption.address);
        }
    }
}
