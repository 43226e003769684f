//! The stack of a thread at the signal that killed it.
//!
//! It comes from the calls that ran, and not from memory. So it is true after a wild jump or a smashed return address.

use anyhow::Result;
use ptrec_trace::{Address, Flow, Instruction, InstructionId, Marker, MarkerKind, ModuleId, Thread};
use serde_json::{Value, json};

use super::last_calls::{AbortingCall, LastCalls};
use crate::stack::ActiveCall;
use crate::{Analyzer, Functions, Selection, StackChange, Stretch, ThreadContext};

/// A call that was under way at the signal.
struct FinalCall {
    call: ActiveCall,
    /// The latest instruction that it ran, if any is in the trace.
    latest: Option<InstructionId>,
}

/// Follows a thread up to its death, and keeps the state of its user code there.
pub struct FinalState<'a> {
    functions: &'a Functions<'a>,
    pub last_calls: LastCalls<'a>,
    /// The latest instruction of each function on the stack, by depth.
    latest: Vec<Option<InstructionId>>,
    /// The number after that of the last user instruction.
    pub end_of_user_code: u64,
    /// The call that raised the signal, supposing that the thread did so itself.
    pub aborting_call: Option<AbortingCall>,
    /// Whether calls of the program that died may be missing from the trace.
    pub is_partial: bool,
    /// Innermost first.
    calls: Vec<FinalCall>,
}

impl<'a> FinalState<'a> {
    pub fn new(functions: &'a Functions<'a>) -> Self {
        Self {
            functions,
            last_calls: LastCalls::new(functions, None),
            latest: Vec::new(),
            end_of_user_code: 0,
            aborting_call: None,
            is_partial: false,
            calls: Vec::new(),
        }
    }

    /// Innermost first. Each caller is shown at its call, and the innermost function at `rip`, where it died.
    pub fn frames(
        &self,
        selection: &Selection,
        thread: &Thread,
        rip: Option<Address>,
    ) -> Result<Vec<ShownFrame>> {
        let trace = selection.trace();
        let mut frames = Vec::new();
        for FinalCall { call, latest } in &self.calls {
            let function = self.functions.get(call.function);
            let frame = match latest.map(|id| trace.instruction(id)) {
                Some(latest) => self.frame_at(latest.module, latest.address, function.name.clone()),
                None => ShownFrame {
                    function: function.name.clone(),
                    address: None,
                    module: function.module.clone(),
                    symbol: function.name.clone(),
                    source: None,
                    left_by_tail_call: false,
                },
            };
            frames.push(ShownFrame { left_by_tail_call: call.left_by_tail_call, ..frame });
        }
        let Some(rip) = rip else { return Ok(frames) };

        // The instruction at `rip` did not retire, so the trace lacks it and its module. That is most likely the module
        // of the instruction before, and else one of those that the thread used.
        let last = self.calls.first().and_then(|call| call.latest).map(|id| trace.instruction(id));
        let counts = selection.excerpt(thread.id, 0..thread.instructions).counts()?;
        let mut used: Vec<ModuleId> = counts.executed().map(|(id, _)| trace.instruction(id).module).collect();
        used.dedup();
        let mut candidates = last.map(|last| last.module).into_iter().chain(used.into_iter().rev());
        if let Some(site) = candidates.find_map(|module| self.function_at(module, rip)) {
            match site.frame_among(&frames, last) {
                Some(index) => {
                    frames.drain(..index);
                    frames[0] = self.frame_at(site.module, rip, frames[0].function.clone());
                }
                None => frames.insert(0, self.frame_at(site.module, rip, site.function)),
            }
        }
        Ok(frames)
    }

    fn frame_at(&self, module: ModuleId, address: Address, function: String) -> ShownFrame {
        let (image, linked) = self.functions.link(module, address);
        let image = &self.functions.images()[image];
        ShownFrame {
            address: Some(address),
            module: image.name.clone(),
            symbol: image.symbol_at(linked).unwrap_or_else(|| function.clone()),
            source: image.line_at(linked),
            function,
            left_by_tail_call: false,
        }
    }

    fn function_at(&self, module: ModuleId, address: Address) -> Option<FaultSite> {
        let (image, linked) = self.functions.link(module, address);
        let image = &self.functions.images()[image];
        let symbol = image.symbols.function_at(linked)?;
        let is_entry = image.symbols.functions[symbol].start == linked;
        Some(FaultSite { module, function: image.function_name(symbol), is_entry })
    }
}

impl Analyzer for FinalState<'_> {
    fn instructions(&mut self, stretch: &Stretch, _: &ThreadContext) -> Result<()> {
        if let Some(latest) = self.latest.last_mut() {
            *latest = stretch.slices().last().map(|slice| InstructionId(slice.ids.end - 1));
        }
        if !self.functions.get(stretch.known_function()).is_kernel {
            self.end_of_user_code = stretch.numbers().end;
        }
        Ok(())
    }

    fn marker(&mut self, marker: &Marker, context: &ThreadContext) -> Result<()> {
        match marker.kind {
            _ if marker.kind.skips_instructions() => self.is_partial = true,
            MarkerKind::Exec { .. } => self.is_partial = false,
            MarkerKind::FatalSignal(_) => {
                self.aborting_call = self.last_calls.aborting_call();
                let calls = context.active_calls().zip(self.latest.iter().rev());
                let of_user_code = calls.filter(|(call, _)| !self.functions.get(call.function).is_kernel);
                self.calls = of_user_code.map(|(call, &latest)| FinalCall { call, latest }).collect();
            }
            _ => {}
        }
        Ok(())
    }

    fn stack_changed(&mut self, change: StackChange, number: u64) -> Result<()> {
        if let StackChange::Call(_) | StackChange::Resume(_) = change {
            self.latest.push(None);
        } else {
            self.latest.pop();
        }
        self.last_calls.stack_changed(change, number)
    }
}

/// The function in which a thread died.
struct FaultSite {
    module: ModuleId,
    function: String,
    /// Whether it died at the function's first instruction.
    is_entry: bool,
}

impl FaultSite {
    /// The index of the frame in which the thread died, or `None` if that was in a further call.
    ///
    /// The stack follows a call or a return only at the next instruction. So `frames` does not show yet what `last`,
    /// the last instruction that retired, did.
    fn frame_among(&self, frames: &[ShownFrame], last: Option<&Instruction>) -> Option<usize> {
        let flow = last.map(|last| last.flow);
        if matches!(flow, Some(Flow::Call | Flow::IndirectCall)) {
            return None;
        }
        let returned = usize::from(flow == Some(Flow::Return) && !self.is_entry);
        let holds_site = |frame: &ShownFrame| {
            self.function
                .strip_prefix(&frame.function)
                .is_some_and(|rest| rest.is_empty() || rest.contains(".cold"))
        };
        let index = frames.iter().skip(returned).position(holds_site)?;
        // A jump to the start of a function that is further out begins a new call of it.
        (index == 0 || !self.is_entry).then_some(returned + index)
    }
}

/// One row of the stack.
pub struct ShownFrame {
    pub function: String,
    address: Option<Address>,
    module: String,
    symbol: String,
    pub source: Option<String>,
    pub left_by_tail_call: bool,
}

impl ShownFrame {
    pub fn row(&self) -> Value {
        let address = self.address.map(|address| address.to_string());
        json!([self.function, address, self.module, self.symbol, self.source, self.left_by_tail_call])
    }
}
