//! What the commands show to people.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, Write};

use indicatif::{HumanBytes, HumanCount, ProgressBar, ProgressStyle};

/// Prints a message on standard error. A closed standard error loses it, and nothing more.
pub fn say(command: &str, message: impl Display) {
    let lines: Vec<String> = message.to_string().lines().map(|line| printable(line).into_owned()).collect();
    io::stderr().write_all(format!("{command}: {}\n", lines.join("\n")).as_bytes()).ok();
}

/// Prints an error with its causes.
pub fn report_error(command: &str, error: &anyhow::Error) {
    say(command, format_args!("error: {error:#}"));
}

/// Whether the reader of our output went away, which ends a command quietly.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(|e| e.kind() == io::ErrorKind::BrokenPipe)
}

/// Text with its control characters escaped, so that a traced program's names cannot drive the terminal.
pub fn printable(text: &str) -> Cow<'_, str> {
    // The two ranges are Unicode's controls for the direction of text, with which a name could disguise a whole line.
    let is_unsafe =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(is_unsafe) {
        return text.into();
    }
    text.chars().map(|c| if is_unsafe(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// Text as one word of a shell command that we suggest.
pub fn shell_word(text: &str) -> Cow<'_, str> {
    shlex::Quoter::new().allow_nul(true).quote(text).unwrap_or(text.into())
}

/// A count with thousands separators.
pub fn grouped(count: u64) -> impl Display {
    HumanCount(count)
}

/// A count with its noun: `1 gap`, `2,000 gaps`.
pub fn counted(count: u64, noun: &str) -> String {
    let ending = match (count, noun.ends_with("ch") || noun.ends_with("ss")) {
        (1, _) => "",
        (_, true) => "es",
        (_, false) => "s",
    };
    format!("{} {noun}{ending}", grouped(count))
}

/// A number of bytes with a binary unit.
pub fn file_size(bytes: u64) -> impl Display {
    HumanBytes(bytes)
}

/// Up to five of the `known` names that a user who typed `wanted` may have meant, nearest first.
pub fn nearest_names<'a>(wanted: &str, known: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    const MOST_SUGGESTIONS: usize = 5;
    let wanted = wanted.to_lowercase();
    // In a short name, one typing error lowers the similarity so far that unrelated names would score higher.
    // So a name that is only one edit away gets a whole point more.
    let score = |name: &str| {
        strsim::jaro_winkler(&wanted, name) + f64::from(strsim::osa_distance(&wanted, name) <= 1)
    };
    let mut scored: Vec<(f64, &str)> =
        known.into_iter().map(|name| (score(&name.to_lowercase()), name)).collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(b.1)));
    scored.dedup_by_key(|(_, name)| *name);
    scored.into_iter().take(MOST_SUGGESTIONS).map(|(_, name)| name).collect()
}

/// A progress bar on standard error. It shows only on a terminal, and clears itself when dropped.
pub fn progress_bar(activity: &'static str, total: u64) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {percent:>3}% {eta}").expect("the template is valid");
    ProgressBar::new(total).with_style(style).with_message(activity)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_shown_as_text() {
        assert_eq!(printable("é\x1b[2J\n"), "é\\u{1b}[2J\\n");
    }

    #[test]
    fn the_nearest_name_comes_first() {
        assert_eq!(nearest_names("OPNEAT", ["read", "openat", "close", "openat"])[..2], ["openat", "read"]);
    }
}
