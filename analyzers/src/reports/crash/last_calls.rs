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

/// The beginnings of the names of functions whose only job is to end the program. Elsewhere the call into the C library
/// shows where a program gave up, but not in a statically linked one, nor in the runtimes of C++ and Rust.
const ABORTING_FUNCTIONS: [&str; 14] = [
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
    matches!(name, "abort" | "raise" | "gsignal")
        || ABORTING_FUNCTIONS.iter().any(|start| name.starts_with(start))
}

#[derive(Clone, Copy)]
struct ListedCall {
    number: u64,
    depth: usize,
    function: FunctionId,
}

/// The call by which a program gave up.
#[derive(Clone, Copy)]
pub struct AbortingCall {
    /// The number of its first instruction.
    pub number: u64,
    depth: usize,
    /// The index of the image whose code made it.
    caller: usize,
}

pub struct LastCalls<'a> {
    functions: &'a Functions<'a>,
    /// If it is known, calls inside libraries are left out, and so are those more than one level below it. They are
    /// mostly a message being printed.
    aborting_call: Option<AbortingCall>,
    stack: Vec<ListedCall>,
    calls: VecDeque<ListedCall>,
}

impl<'a> LastCalls<'a> {
    pub fn new(functions: &'a Functions<'a>, aborting_call: Option<AbortingCall>) -> Self {
        Self { functions, aborting_call, stack: Vec::new(), calls: VecDeque::new() }
    }

    /// The outermost call under way that is in the innermost one's library, or known to end the program.
    pub fn aborting_call(&self) -> Option<AbortingCall> {
        let frames = self.stack.iter().map(|call| (call, self.functions.get(call.function)));
        let frames: Vec<(&ListedCall, &Function)> =
            frames.filter(|(_, function)| !function.is_kernel).collect();
        let library = frames.last().map(|(_, innermost)| innermost.image)?;
        let into_library =
            frames.iter().rposition(|(_, function)| function.image != library).map(|it| it + 1);
        let into_ending = frames.iter().position(|(_, function)| ends_the_program(function));
        let index = into_library.into_iter().chain(into_ending).min()?;
        let (call, _) = frames[index];
        let (_, caller) = frames[index.checked_sub(1)?];
        Some(AbortingCall { number: call.number, depth: call.depth, caller: caller.image })
    }

    fn is_of_interest(&self, call: ListedCall) -> bool {
        let function = self.functions.get(call.function);
        let caller = self.stack.last().map(|caller| self.functions.get(caller.function).image);
        let is_near = |aborting_call: AbortingCall| {
            let is_programs = function.image == aborting_call.caller || caller == Some(aborting_call.caller);
            is_programs && call.depth <= aborting_call.depth + 1
        };
        !function.is_kernel && !function.is_trampoline && self.aborting_call.is_none_or(is_near)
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
            Column::id("depth").data_only(),
            Column::text("function").data_only(),
            Column::name("call").text_only(),
        ];
        let title = if self.aborting_call.is_some() {
            "Last calls, up to the one that raised the signal"
        } else {
            "Last calls"
        };
        Table::new(columns, rows).keyed("last_calls").titled(title)
    }
}

impl Analyzer for LastCalls<'_> {
    #[inline]
    fn wants_code(&self) -> bool {
        false
    }

    fn stack_changed(&mut self, change: StackChange, number: u64) -> Result<()> {
        let (StackChange::Call(function) | StackChange::Resume(function)) = change else {
            self.stack.pop();
            return Ok(());
        };
        let call = ListedCall { number, depth: self.stack.len(), function };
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
