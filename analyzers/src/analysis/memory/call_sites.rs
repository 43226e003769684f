//! A call stack that says where each caller made its call.

use ptrec_trace::{InstructionId, Trace};
use serde_json::{Value, json};

use crate::stack::ActiveCall;
use crate::{FunctionId, Functions, StackChange, Stretch, ThreadContext};

/// One call on a stack.
#[derive(Clone, PartialEq)]
pub struct CallSite {
    pub function: String,
    module: String,
    source: Option<String>,
    /// The name in the PLT stub that led here. A stripped library has no other name for `strcpy`'s real code.
    called_as: Option<String>,
    left_by_tail_call: bool,
}

impl CallSite {
    pub fn text(&self) -> String {
        let called_as = self.called_as.as_ref().map_or(String::new(), |name| format!(", called as {name}"));
        let source = self.source.as_ref().map_or(String::new(), |source| format!("  {source}"));
        let tail_call = if self.left_by_tail_call { "  (left by a tail call)" } else { "" };
        format!("{} ({}{called_as}){source}{tail_call}", self.function, self.module)
    }

    /// Gives a JSON object the members `stack`, which has only the names, and `frames`.
    pub fn add_to(stack: &[Self], object: &mut Value) {
        object["stack"] = stack.iter().map(|site| site.function.as_str()).collect();
        let frame = |site: &Self| {
            json!({
                "function": site.function, "module": site.module, "source": site.source,
                "called_as": site.called_as, "left_by_tail_call": site.left_by_tail_call,
            })
        };
        object["frames"] = stack.iter().map(frame).collect();
    }
}

#[derive(Clone, Copy)]
struct Level {
    /// The latest instruction that the call ran, unless that was not selected.
    latest: Option<InstructionId>,
    stub: Option<FunctionId>,
}

/// An analyzer of a walk with a stack passes its instructions and the stack's changes on to this.
pub struct CallSites<'a> {
    trace: &'a Trace,
    functions: &'a Functions<'a>,
    /// Outermost first.
    levels: Vec<Level>,
    /// The number after that of the latest selected instruction.
    reached: u64,
    /// The PLT stub whose target is about to replace it.
    stub: Option<FunctionId>,
}

impl<'a> CallSites<'a> {
    pub fn new(trace: &'a Trace, functions: &'a Functions<'a>) -> Self {
        Self { trace, functions, levels: Vec::new(), reached: 0, stub: None }
    }

    #[inline]
    pub fn follow(&mut self, stretch: &Stretch) {
        if let Some(level) = self.levels.last_mut() {
            level.latest = stretch.slices().last().map(|slice| InstructionId(slice.ids.end - 1));
        }
        self.reached = stretch.numbers().end;
        self.stub = None;
    }

    pub fn change(&mut self, change: StackChange, number: u64) {
        match change {
            StackChange::Call(_) | StackChange::Resume(_) => {
                let is_followed = self.reached == number;
                if let Some(caller) = self.levels.last_mut().filter(|_| !is_followed) {
                    caller.latest = None;
                }
                self.levels.push(Level { latest: None, stub: self.stub.take().filter(|_| is_followed) });
            }
            StackChange::Return(id) | StackChange::Suspend(id) => {
                let earlier_stub = self.levels.pop().and_then(|level| level.stub);
                let function = self.functions.get(id);
                let is_replaced = function.is_trampoline && change == StackChange::Return(id);
                // The lazy binder is a second trampoline, behind the stub that has the name.
                let own = || function.name.ends_with("@plt").then_some(id);
                self.stub = if is_replaced { earlier_stub.or_else(own) } else { None };
            }
        }
    }

    /// Innermost first, with the innermost call at this instruction. Calls that left by a tail call are in it, since
    /// the function that only jumps to `strcpy` is the one that people look for.
    pub fn stack(&self, context: &ThreadContext, innermost: Option<InstructionId>) -> Vec<CallSite> {
        let calls = context.active_calls().zip(self.levels.iter().rev()).enumerate();
        let site = |(depth, (call, level)): (usize, (ActiveCall, &Level))| {
            let function = self.functions.get(call.function);
            let instruction = if depth == 0 { innermost } else { level.latest };
            let stub = level.stub.and_then(|stub| self.functions.get(stub).name.strip_suffix("@plt"));
            CallSite {
                function: function.name.clone(),
                module: function.module.clone(),
                source: instruction.and_then(|id| self.functions.source_line(self.trace.instruction(id))),
                called_as: stub.filter(|name| *name != function.name).map(str::to_owned),
                left_by_tail_call: call.left_by_tail_call,
            }
        };
        let mut stack: Vec<CallSite> = calls.map(site).collect();
        // The dynamic loader's own start-up code jumped to the program's, and is no caller of it.
        while stack
            .pop_if(|outermost| outermost.left_by_tail_call && outermost.module.starts_with("ld-"))
            .is_some()
        {}
        stack
    }
}
