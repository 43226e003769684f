//! Where two runs first part, in spite of address randomisation.
//!
//! `threads` pairs the threads, and each pair is compared from its start. `layout` knows how far memory has moved,
//! `frames` checks the addresses against that, and `string_functions` steps over what the stack's random alignment
//! changes in libc.

mod frames;
mod gather;
mod layout;
mod string_functions;
mod threads;

use std::collections::BTreeSet;
use std::thread;

use anyhow::Result;
use ptrec_trace::{Part, Thread, ThreadId, Time, Trace};

use super::code::{Code, Token};
use super::findings::{Findings, First, Row};
use super::granularity::Granularity;
use super::parting::{Deed, Parting, Side};
use super::stream::{self, Cursor, Position};
use super::{Options, evidence};
use crate::linux::lossy_text;
use crate::output::counted;
use crate::parallel::Progress;
use crate::time::Timeline;
use crate::{Needs, Selection};
use frames::{AddressChecker, StackUse};
use layout::Layout;
use string_functions::StringFunctions;
use threads::History;

/// `chooses_ids` says whether the first run's threads were chosen by their ids, which the second's cannot be.
pub fn compare(selections: [&Selection; 2], chooses_ids: bool, options: &Options) -> Result<Findings> {
    let traces = selections.map(Selection::trace);
    let code = Code::new(&selections)?;
    let setups = [traces[0].setup()?, traces[1].setup()?];
    let is_repeatable = setups.iter().all(|setup| setup.repeatable);
    let keeps_start = |part: &Part| {
        matches!(part, Part::StopAt(_) | Part::Duration(_) | Part::MaxSize(_) | Part::EndsEarly)
    };
    let is_partial = !setups.iter().flat_map(|setup| &setup.parts).all(keeps_start);
    let mut comparer = Comparer {
        selections,
        code: &code,
        uses: code.instructions().map(|known| known.and_then(StackUse::of).unwrap_or_default()).collect(),
        layout: Layout::new(traces, &code, is_partial),
        string_functions: (!is_repeatable).then(|| StringFunctions::find(&code, selections)).transpose()?,
        granularity: options.granularity(),
        set_aside: 0,
    };
    let histories = [threads::histories(traces[0])?, threads::histories(traces[1])?];
    let pairs = threads::pairs(&histories);
    if code.has_addresses {
        comparer.learn_layout(&pairs, &histories)?;
    }

    let mut findings =
        Findings { subject: "The runs".to_owned(), has_addresses: code.has_addresses, ..Findings::default() };
    let progress = crate::walk::progress(&selections[0].filter, "Comparing", Needs::Threads);
    for pair in pairs {
        let is_selected =
            |side: usize| pair[side].is_some_and(|id| selections[side].filter.windows.has_thread(id));
        if is_selected(0) || (is_selected(1) && !chooses_ids) {
            findings.rows.push(comparer.compare_threads(pair, &progress)?);
        }
    }

    evidence::judge_runs(&traces, &["the first run", "the second run"], options, &mut findings)?;
    let mut hints = evidence::judge_pair(traces, &code, options, &mut findings)?;
    if let Some(row) = earliest(&findings.rows, traces[0])? {
        hints.extend(advice(&findings.rows[row], traces, is_repeatable));
        let labels = [0, 1].map(|side| format!("{} run", ["First", "Second"][side]));
        findings.first = Some(First { row, subject: findings.subject.clone(), labels, calls: None, hints });
    } else if findings.rows.iter().all(|row| row.instructions == 0) {
        findings.failures.extend(options.allowances.judge_emptiness("no user instruction is selected"));
    }
    comparer.add_caveats(&mut findings);
    Ok(findings)
}

/// The row that parts first by the first run's clock. A thread that only one run has is a consequence, and comes last.
fn earliest(rows: &[Row], trace: &Trace) -> Result<Option<usize>> {
    let mut times = Vec::new();
    for (index, parting) in
        rows.iter().enumerate().filter_map(|(index, row)| Some((index, row.parting.as_ref()?)))
    {
        let has_both = !parting.sides.iter().any(|side| matches!(side.deed, Deed::IsAbsent));
        let time = match parting.sides[0].position.filter(|_| has_both) {
            Some(Position { thread, number }) => Timeline::time_of(trace, thread, number)?,
            None => Time(u64::MAX),
        };
        times.push((time, index));
    }
    Ok(times.into_iter().min().map(|(_, index)| index))
}

fn advice(row: &Row, traces: [&Trace; 2], is_repeatable: bool) -> Vec<String> {
    let takes_signal =
        |parting: &Parting| parting.sides.iter().any(|side| matches!(side.deed, Deed::TakesSignal));
    let mut advice = Vec::new();
    if row.parting.as_ref().is_some_and(takes_signal) || traces[0].threads().len() > 1 {
        advice.push("signals and the order of threads vary from run to run; --function NAME --callees compares only that code");
    }
    if !is_repeatable {
        advice.push(
            "random numbers, and code that hashes or aligns pointers, vary from run to run unless both are recorded with \
             `ptrec --repeatable`; clocks and process ids vary even then. --from and --function narrow the comparison",
        );
    }
    advice.into_iter().map(str::to_owned).collect()
}

struct Comparer<'a, 't> {
    selections: [&'a Selection<'t>; 2],
    code: &'a Code<'t>,
    /// By token.
    uses: Vec<StackUse>,
    layout: Layout,
    /// `None` if nothing is random, so that nothing needs to be set aside.
    string_functions: Option<StringFunctions>,
    granularity: Granularity,
    set_aside: u64,
}

impl<'t> Comparer<'_, 't> {
    fn thread(&self, side: usize, id: ThreadId) -> &'t Thread {
        &self.selections[side].trace().threads()[id.index()]
    }

    fn learn_layout(&mut self, pairs: &[[Option<ThreadId>; 2]], histories: &[Vec<History>; 2]) -> Result<()> {
        let growths = argument_growths(self.selections.map(|it| &it.trace().info().command[..]));
        for ids in pairs.iter().filter_map(|[first, second]| Some([(*first)?, (*second)?])) {
            let [first, second] = [0, 1].map(|side| &histories[side][ids[side].index()]);
            self.layout.add_mappings([&first.mappings, &second.mappings]);
            let execs = first.execs.iter().zip(&second.execs).map(|(first, second)| [*first, *second]);
            for starts in std::iter::once([0, 0]).chain(execs) {
                let pointer = |side: usize| {
                    let thread = self.thread(side, ids[side]);
                    gather::first_stack_address(
                        self.selections[side],
                        thread,
                        starts[side],
                        (self.code, side),
                        &self.uses,
                    )
                };
                if let Some(pointers) = pointer(0)?.zip(pointer(1)?) {
                    self.layout.add_stack(pointers.into());
                    if starts[0] > 0 {
                        self.layout.add_strings(pointers.into(), &BTreeSet::from([0]));
                    } else if ids[0] == ThreadId(0) {
                        self.layout.add_strings(pointers.into(), &growths);
                    }
                }
            }
        }
        Ok(())
    }

    fn compare_threads(&mut self, pair: [Option<ThreadId>; 2], progress: &Progress) -> Result<Row> {
        let threads = [0, 1].map(|side| pair[side].map(|id| self.thread(side, id)));
        let tids = threads.map(|thread| thread.map_or("none".to_owned(), |thread| thread.tid.to_string()));
        let name = threads[0].or(threads[1]).map(|thread| lossy_text(&thread.name)).unwrap_or_default();
        let name = format!("{name} ({} and {})", tids[0], tids[1]);
        let mut row = Row { name, calls: None, instructions: 0, parting: None, is_complete: true };
        let (code, selections) = (self.code, self.selections);
        thread::scope(|scope| {
            let start = |side: usize| {
                let batches = stream::start(scope, code, side, move |sink| {
                    let progress = if side == 0 { progress } else { &Progress::HIDDEN };
                    let thread = threads[side].filter(|it| selections[side].filter.windows.has_thread(it.id));
                    thread.map_or(Ok(()), |thread| gather::thread(selections[side], thread, progress, sink))
                });
                batches.map(Cursor::new)
            };
            self.compare_streams(&mut [&mut start(0)?, &mut start(1)?], &mut row)
        })?;
        for (side, _) in
            row.parting.iter_mut().flat_map(|it| &mut it.sides).zip(pair).filter(|(_, id)| id.is_none())
        {
            *side = Side { position: None, deed: Deed::IsAbsent };
        }
        Ok(row)
    }

    fn compare_streams(&mut self, cursors: &mut [&mut Cursor; 2], row: &mut Row) -> Result<()> {
        let code = self.code;
        let mut checker = AddressChecker::new(code, &self.uses, &mut self.layout, self.granularity);
        while cursors[0].fill()? | cursors[1].fill()? {
            let mut common = cursors[0].common_length(cursors[1], code);
            if let Some(missing) = Token::first_missing(&cursors[0].tokens()[..common.tokens]) {
                common = cursors[0].length_of(missing, code);
            }
            let parting = if common.tokens > 0 {
                let tokens = &cursors[0].tokens()[..common.tokens];
                let words = cursors.each_ref().map(|cursor| &cursor.words()[..common.words]);
                let resumptions: Vec<usize> =
                    cursors[0].landmarks(common.tokens).filter(|it| it.resumes).map(|it| it.index).collect();
                let differing = code
                    .has_addresses
                    .then(|| checker.first_difference(tokens, words, &resumptions))
                    .flatten();
                row.instructions +=
                    Token::instructions_among(&tokens[..differing.map_or(common.tokens, |it| it.token)]);
                let Some(differing) = differing else {
                    cursors.iter_mut().for_each(|cursor| cursor.advance(common));
                    continue;
                };
                differing.into_parting(cursors, code)
            } else if cursors.iter().any(|cursor| cursor.tokens().first() == Some(&Token::MISSING)) {
                row.is_complete = false;
                break;
            } else {
                Parting::of_paths(cursors, code)?
            };
            let may_be_alignment =
                |it: &&StringFunctions| it.may_part_by_alignment(cursors[0], parting.kind, code);
            match self.string_functions.as_ref().filter(may_be_alignment) {
                Some(functions) if functions.step_over(cursors, code, &self.uses, &mut checker)? => {
                    self.set_aside += 1
                }
                _ => {
                    row.parting = Some(parting);
                    break;
                }
            }
        }
        Ok(())
    }

    fn add_caveats(&self, findings: &mut Findings) {
        findings.fields.insert("set_aside".to_owned(), self.set_aside.into());
        if self.set_aside > 0 {
            let calls = counted(self.set_aside, "call");
            findings.exception = format!(", apart from {calls} of libc's string functions");
            findings.notes.extend(findings.first.is_none().then(|| {
                format!(
                    "warning: {calls} of libc's string functions differed and did not count, since the stack's random \
                     alignment can cause that. So can their data; to tell, record both runs with `ptrec --repeatable`"
                )
            }));
        }
        if self.layout.learned > 0 {
            findings.limits.push(format!(
                "the trace does not show where {} of memory began, so the first access to each was taken to be the same",
                counted(self.layout.learned, "region")
            ));
        }
        let stopped = findings.rows.iter().filter(|row| !row.is_complete).count() as u64;
        if stopped > 0 {
            findings
                .notes
                .push(format!("warning: {} could be compared only up to a gap", counted(stopped, "thread")));
        }
    }
}

/// By how many bytes the second command's strings are longer, from each of them up to the top of the stack.
///
/// The program's path lies at the top, then the environment, and then the arguments, the last one first.
fn argument_growths([first, second]: [&[Vec<u8>]; 2]) -> BTreeSet<i64> {
    let length =
        |command: &[Vec<u8>], index: usize| command.get(index).map_or(0, |word| word.len() as i64 + 1);
    let mut growth = length(second, 0) - length(first, 0);
    let mut growths = BTreeSet::from([0, growth]);
    for index in (0..first.len().max(second.len())).rev() {
        growth += length(second, index) - length(first, index);
        growths.insert(growth);
    }
    growths
}
