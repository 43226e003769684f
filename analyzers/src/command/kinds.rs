//! Which of the common options each report can honour. It refuses the others, and never ignores one.

use std::fmt;

use crate::Selectors;
use crate::output::Format;

/// A command line that clap accepts, with an option that its report has no use for.
#[derive(Debug)]
pub(super) struct WrongUsage(String);

impl fmt::Display for WrongUsage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for WrongUsage {}

/// What a report writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Output {
    Tables,
    /// Lines that are printed as they come.
    Listing,
    /// The HTML page, which holds tables.
    Page,
    /// Another tool's format.
    Export,
}

/// What a report reads of a trace.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Input {
    /// The selected instructions, which it counts or lists.
    Instructions,
    /// Syscalls and other events, which are neither user nor kernel code.
    Events,
    WholeThreads,
    /// A thread up to its death.
    Death,
}

#[derive(Clone, Copy)]
pub(super) struct Kind {
    pub output: Output,
    pub input: Input,
    /// Whether it was asked for a verdict.
    pub is_gate: bool,
}

impl Kind {
    pub const fn new(output: Output, input: Input) -> Self {
        Self { output, input, is_gate: false }
    }

    pub fn check(self, format: Format, top: Option<u64>, selectors: &Selectors) -> Result<(), WrongUsage> {
        let shortens = top.is_some_and(|rows| rows > 0);
        let refusal = match self.output {
            Output::Listing if shortens => {
                Some("--top shortens tables, and this report is a listing; use --limit, or `| head`")
            }
            Output::Export if shortens => {
                Some("--top shortens tables, and an export has none; select less, as with --limit")
            }
            Output::Page if format != Format::Text => Some("--format is not for html, which writes a page"),
            Output::Export if format != Format::Text => {
                Some("--format is not for export; --to chooses its format")
            }
            _ => None,
        };
        if let Some(refusal) = refusal {
            return Err(WrongUsage(refusal.to_owned()));
        }
        for selector in selectors.given() {
            if let Some(reason) = self.input.refuses(&selector.option) {
                return Err(WrongUsage(format!("--{} does not apply here: {reason}", selector.option)));
            }
        }
        Ok(())
    }
}

impl Input {
    /// Why it cannot honour the selector of this name.
    fn refuses(self, option: &str) -> Option<&'static str> {
        let chooses_threads = matches!(option, "pid" | "tid" | "comm" | "cpu" | "machine");
        match self {
            Self::Events if option == "space" => Some("events are neither user nor kernel code"),
            Self::WholeThreads if !chooses_threads => {
                Some("check reads whole threads; choose them with --pid, --tid, --comm, --cpu or --machine")
            }
            Self::Death if !chooses_threads && option != "snapshot" => Some(
                "crash follows a thread to its death; choose it with --pid, --tid, --comm, --cpu, --machine or --snapshot",
            ),
            _ => None,
        }
    }
}
