//! The result of one of the self-test's tests.

use std::io::{self, Write};

use ptrec_cli::printable;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Passed,
    Failed,
    NotTried,
}

/// A verdict, with what was seen or what stood in the way.
pub struct Finding {
    pub verdict: Verdict,
    detail: String,
}

impl Finding {
    pub fn passed(detail: String) -> Self {
        Self { verdict: Verdict::Passed, detail }
    }

    pub fn not_tried(reason: impl Into<String>) -> Self {
        Self { verdict: Verdict::NotTried, detail: reason.into() }
    }

    pub fn failed(error: anyhow::Error) -> Self {
        Self { verdict: Verdict::Failed, detail: format!("{error:#}") }
    }

    /// Prints it at once, since the next may take a while. `width` is that of the column of names.
    pub fn print(&self, name: &str, width: usize) {
        let verdict = match self.verdict {
            Verdict::Passed => "ok",
            Verdict::Failed => "FAILED",
            Verdict::NotTried => "not tried",
        };
        let lines: Vec<_> = self.detail.lines().map(printable).collect();
        writeln!(io::stdout(), "{name:<width$}{verdict}: {}", lines.join(&format!("\n{:width$}", ""))).ok();
    }
}
