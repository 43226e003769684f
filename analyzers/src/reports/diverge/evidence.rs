//! Why finding no difference may prove nothing.

use std::collections::BTreeSet;

use anyhow::Result;
use ptrec_trace::{ModuleId, ModuleKind, Part, Trace};

use super::Options;
use super::code::{Code, FileId};
use super::findings::Findings;
use crate::linux::lossy_text;
use crate::reports::diff::{Conditions, Platform};
use crate::reports::ending::RunEnding;
use crate::reports::gate::Losses;

/// A shell's status for a command that a signal killed is this plus the signal.
const KILLED: i32 = 128;
/// A message names no more files than this.
const MOST_NAMES: usize = 5;

/// What holds for any run that is compared. `names` say which run each is.
pub fn judge_runs(
    traces: &[&Trace],
    names: &[&str],
    options: &Options,
    findings: &mut Findings,
) -> Result<()> {
    let losses: Vec<Losses> = traces.iter().map(|trace| Losses::of(trace)).collect::<Result<_>>()?;
    findings.failures.extend(options.allowances.judge_losses(&losses.iter().collect::<Vec<_>>()));
    findings.fields.insert("gaps".into(), losses.iter().map(|it| it.gaps).sum::<u64>().into());
    findings.fields.insert("unmarked_losses".into(), losses.iter().map(|it| it.unmarked).sum::<u64>().into());
    for (trace, name) in traces.iter().zip(names) {
        let ending = RunEnding::of(trace)?;
        // A test's status is often its result, such as "the keys differ", and says nothing against the trace.
        let status = ending.status.filter(|status| *status > KILLED);
        if (RunEnding { status, ..ending.clone() }).is_failure() {
            findings.failures.extend(options.allowances.judge_ending(&format!("{name} ended with {ending}")));
        } else if ending.is_failure() {
            findings.notes.push(format!("warning: {name} ended with {ending}"));
        }
        let parts = trace.setup()?.parts;
        let is_cut = |part: &&Part| matches!(part, Part::Duration(_) | Part::MaxSize(_) | Part::EndsEarly);
        if let Some(cut) = parts.iter().find(is_cut) {
            let how = format!("the recording of {name} was cut short ({cut})");
            findings.failures.extend(options.allowances.judge_ending(&how));
        }
        if !parts.is_empty() {
            let parts: Vec<String> = parts.iter().map(Part::to_string).collect();
            findings.limits.push(format!("only a part of {name} was recorded ({})", parts.join(", ")));
        }
    }
    Ok(())
}

/// Judges whether two runs can be compared at all. Returns their differences that may explain a parting.
pub fn judge_pair(
    traces: [&Trace; 2],
    code: &Code,
    options: &Options,
    findings: &mut Findings,
) -> Result<Vec<String>> {
    let setups = [traces[0].setup()?, traces[1].setup()?];
    let [first, second] = [Conditions::of(traces[0], &setups[0])?, Conditions::of(traces[1], &setups[1])?];
    let mut obstacles = Vec::new();
    if first.parts != second.parts {
        obstacles.push(format!("the first run is {} and the second is {}", first.extent(), second.extent()));
    } else if !first.arbitrary_parts.is_empty() {
        obstacles.push(format!(
            "the runs are cut wherever their work stood ({})",
            first.arbitrary_parts.join(", ")
        ));
    }
    let files = differing_files(traces, code);
    if !files.is_empty() {
        let named: Vec<&str> = files.iter().take(MOST_NAMES).map(String::as_str).collect();
        obstacles
            .push(format!("the runs have different programs, libraries or builds ({})", named.join(", ")));
    }
    findings.failures.extend(obstacles.iter().filter(|_| !options.allow_incomparable).map(|why| {
        format!(
            "failed: {why}, so they cannot count as the same; --allow-incomparable compares them as they are"
        )
    }));

    let mut causes = Platform::of(traces[0], &setups[0]).differences(&Platform::of(traces[1], &setups[1]));
    if let Some(names) = first.differing_variables(&second).filter(|names| !names.is_empty()) {
        let named: Vec<&str> = names.into_iter().take(MOST_NAMES).collect();
        causes.push(format!(
            "the runs' environments differ ({}), and a program's start-up reads them; record both under `env -i`, or \
             compare with `--from main`",
            named.join(", ")
        ));
    }
    if traces[0].info().command.len() != traces[1].info().command.len() {
        causes.push(
            "the commands have different numbers of arguments; `--from main` leaves out the start-up"
                .to_owned(),
        );
    }
    Ok(causes)
}

/// The names of the files whose code only one of the runs has.
fn differing_files(traces: [&Trace; 2], code: &Code) -> BTreeSet<String> {
    let files = |side: usize| {
        let modules = traces[side].modules().iter().zip((0..).map(ModuleId));
        let of_files = modules.filter(|(module, _)| module.kind == ModuleKind::File);
        of_files.map(move |(module, id)| (code.file(side, id), module))
    };
    let ids = [0, 1].map(|side| files(side).map(|(file, _)| file).collect::<BTreeSet<FileId>>());
    let own = |side: usize| files(side).filter(|(file, _)| !ids[0].contains(file) || !ids[1].contains(file));
    // Reading the clock or not is a matter of the path.
    let names =
        own(0).chain(own(1)).map(|(_, module)| lossy_text(&module.path)).filter(|path| path != "[vdso]");
    names.map(|path| path.rsplit('/').next().unwrap_or_default().to_owned()).collect()
}
