//! The calls that led up to a thread's death.
//!
//! A program that aborts decides so long before the signal: the library formats a message, blocks signals and
//! raises one, in dozens of calls that say nothing about the cause. For such a death, the list ends with the call by
//! which the program gave up.

use std::collections::VecDeque;

use anyhow::Result;
use serde_json::json;

use crate::output::{Column, Table};
use crate::{Analyzer, Function, FunctionId, Functions, StackChange};

const LAST_CALLS: usize = 10;

/// How the names of functions begin that only end the program. They show the way in where no module does: in a
/// statically linked program, and in the runtimes of C++ and Rust.
const ENDINGS: [&str; 14] = [
    "__assert_fail",
    "__assert_perror_fail",
    "__stack_chk_fail",
    "__chk_fail",
    "__fortify_fail",
    "__libc_message",
    "malloc_printerr",
    "__cxa_throw",
    "__cxa_rethrow",
    "std::terminate(",
    "std::__throw_",
    "core::panicking::",
    "std::process::abort",
    "runtime.fatal",
];

fn ends_the_program(function: &Function) -> bool {
    let name = function.name.as_str();
    matches!(name, "abort" | "raise" | "gsignal") || ENDINGS.iter().any(|start| name.starts_with(start))
}

#[derive(Clone, Copy)]
struct Call {
    number: u64,
    depth: usize,
    function: FunctionId,
}

/// The call by which a program gave up.
#[derive(Clone, Copy)]
pub struct Surrender {
    /// The number of its first instruction.
    pub number: u64,
    depth: usize,
    /// The image that made it.
    caller: usize,
}

pub struct LastCalls<'a> {
    functions: &'a Functions<'a>,
    /// If it is known, calls inside libraries and far below it are left out. They are mostly a message being printed.
    surrender: Option<Surrender>,
    stack: Vec<Call>,
    calls: VecDeque<Call>,
}

impl<'a> LastCalls<'a> {
    pub fn new(functions: &'a Functions<'a>, surrender: Option<Surrender>) -> Self {
        Self { functions, surrender, stack: Vec::new(), calls: VecDeque::new() }
    }

    /// The outermost call under way that is in the innermost one's library, or known to end the program.
    pub fn surrender(&self) -> Option<Surrender> {
        let frames = self.stack.iter().map(|call| (call, self.functions.get(call.function)));
        let frames: Vec<(&Call, &Function)> = frames.filter(|(_, function)| !function.is_kernel).collect();
        let library = frames.last()?.1.image;
        let into_library =
            frames.iter().rposition(|(_, function)| function.image != library).map(|it| it + 1);
        let into_ending = frames.iter().position(|(_, function)| ends_the_program(function));
        let index = into_library.into_iter().chain(into_ending).min()?;
        let (call, caller) = (frames[index].0, frames[index.checked_sub(1)?].1);
        Some(Surrender { number: call.number, depth: call.depth, caller: caller.image })
    }

    fn is_of_interest(&self, call: Call) -> bool {
        let function = self.functions.get(call.function);
        let caller = self.stack.last().map(|caller| self.functions.get(caller.function).image);
        let is_near = |surrender: Surrender| {
            let is_programs = function.image == surrender.caller || caller == Some(surrender.caller);
            is_programs && call.depth <= surrender.depth + 1
        };
        !function.is_kernel && !function.is_trampoline && self.surrender.is_none_or(is_near)
    }

    pub fn table(&self) -> Table {
        let shallowest = self.calls.iter().map(|call| call.depth).min().unwrap_or(0);
        let rows = self.calls.iter().map(|call| {
            let name = &self.functions.get(call.function).name;
            let indent = "  ".repeat((call.depth - shallowest).min(LAST_CALLS));
            json!([call.number, call.depth, name, format!("{indent}{name}")])
        });
        let columns = [
            Column::id("n"),
            Column::id("depth").in_text_if(false),
            Column::text("function").in_text_if(false),
            Column::name("call").text_only(),
        ];
        let title = if self.surrender.is_some() {
            "Last calls, up to the one that raised the signal"
        } else {
            "Last calls"
        };
        Table::new(columns, rows).keyed("last_calls").titled(title)
    }
}

impl Analyzer for LastCalls<'_> {
    fn stack_changed(&mut self, change: StackChange, number: u64) -> Result<()> {
        let (StackChange::Call(function) | StackChange::Resume(function)) = change else {
            self.stack.pop();
            return Ok(());
        };
        let call = Call { number, depth: self.stack.len(), function };
        if matches!(change, StackChange::Call(_)) && self.is_of_interest(call) {
            if self.calls.len() == LAST_CALLS {
                self.calls.pop_front();
            }
            self.calls.push_back(call);
        }
        self.stack.push(call);
        Ok(())
    }
}
