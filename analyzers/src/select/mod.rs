//! The part of a trace that a report is about.

mod names;
mod options;
mod snapshots;
mod who;
mod window;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, bail, ensure};
use ptrec_trace::{Address, MachineId, Segment, Syscall, Thread, ThreadId, Trace};

pub(crate) use names::{NamedCode, Pattern, RowFilter, find_syscalls, without_clone_suffix};
use options::SegmentKind;
pub use options::Selectors;
pub(crate) use options::{GivenSelector, Space};
pub(crate) use snapshots::snapshots;
use who::{Share, Who};
pub(crate) use who::{machine_name, machines};

use crate::code::Tracepoints;
use crate::{FunctionId, Functions, Place};

/// The part of a trace that some [`Selectors`] choose.
pub struct Selection<'t> {
    trace: &'t Trace,
    debug_folders: Vec<PathBuf>,
    functions: Arc<OnceLock<Functions<'t>>>,
    tracepoints: OnceLock<Tracepoints>,
    /// The instruction numbers chosen in each thread.
    windows: Vec<Option<Range<u64>>>,
    /// The same after `--snapshot` alone, if it was given.
    snapshot_windows: Option<Vec<Option<Range<u64>>>>,
    pub(crate) context: ContextFilter,
    pub(crate) space: Space,
    pub(crate) code: Option<NamedCode>,
    pub(crate) callees: bool,
    /// Why the selection may hold less than the user expects.
    notes: Vec<String>,
}

/// The selectors whose verdict changes only at markers.
#[derive(Default)]
pub(crate) struct ContextFilter {
    who: Who,
    /// By thread. Empty if everyone is chosen.
    shares: Vec<Share>,
    syscalls: Vec<Syscall>,
    segments: Vec<SegmentKind>,
    /// Whether `--no-recorder` was given, and the trace has kernel code for it to act on.
    pub omits_recorder: bool,
}

impl ContextFilter {
    pub fn accepts_all_of(&self, thread: ThreadId) -> bool {
        self.shares.get(thread.index()).is_none_or(|share| *share == Share::All)
            && !self.wants_segments()
            && !self.omits_recorder
    }

    fn wants_segments(&self) -> bool {
        !self.syscalls.is_empty() || !self.segments.is_empty()
    }

    /// What happens while the recorder's code runs, such as a tracepoint's hit, is the program's and stays selected.
    pub fn accepts_instructions(&self, place: &Place) -> bool {
        self.accepts(place) && !(self.omits_recorder && place.is_in_recorder())
    }

    pub fn accepts(&self, place: &Place) -> bool {
        self.accepts_thread(place) && (!self.wants_segments() || self.accepts_segments(place))
    }

    /// A syscall and its result lie outside its segment, and are selected with it.
    pub fn accepts_syscall(&self, place: &Place, call: Syscall) -> bool {
        self.accepts_thread(place)
            && (self.syscalls.is_empty() || self.syscalls.contains(&call))
            && (self.segments.is_empty() || self.segments.contains(&SegmentKind::Syscall))
    }

    pub fn accepts_thread(&self, place: &Place) -> bool {
        self.who.accepts(&place.name, place.cpu, place.machine)
    }

    pub fn accepts_machine(&self, machine: MachineId) -> bool {
        self.who.machine.is_none_or(|chosen| chosen == machine)
    }

    fn accepts_segments(&self, place: &Place) -> bool {
        let Some(innermost) = place.segments().next_back().and_then(SegmentKind::of) else { return false };
        let is_wanted = |segment| matches!(segment, Segment::Syscall(call) if self.syscalls.contains(&call));
        (self.syscalls.is_empty() || place.segments().any(is_wanted))
            && if self.segments.is_empty() {
                innermost == SegmentKind::Syscall
            } else {
                self.segments.contains(&innermost)
            }
    }
}

impl<'t> Selection<'t> {
    /// Fails, with the nearest names, if a selector names something that the trace lacks.
    pub fn new(trace: &'t Trace, selectors: &Selectors) -> Result<Self> {
        if let Some(folder) = selectors.debug_dir.iter().find(|folder| !folder.exists()) {
            bail!("--debug-dir {}: no such folder", folder.display());
        }
        ensure!(
            !selectors.no_recorder || !selectors.segment.contains(&SegmentKind::Recorder),
            "--no-recorder leaves out what --segment recorder selects; give only one of them"
        );
        let who = Who::new(trace, selectors)?;
        let shares = who.shares(trace)?;
        let windows = chosen_threads(trace, selectors)?.into_iter().zip(&shares);
        let windows = windows.map(|(window, share)| window.filter(|_| *share != Share::None)).collect();
        let mut selection = Self::of_windows(trace, &selectors.debug_dir, windows);
        selection.narrow_windows(selectors)?;
        let (syscalls, nth) = window::parse_syscalls(&selectors.syscall)?;
        let has_kernel_code = trace.chunks().iter().any(|chunk| chunk.kernel_instructions > 0);
        selection.context = ContextFilter {
            who,
            shares,
            syscalls,
            segments: selectors.segment.clone(),
            omits_recorder: selectors.no_recorder && has_kernel_code,
        };
        if let Some(nth) = nth {
            selection.narrow_to_call(nth)?;
        }
        selection.choose_code(selectors)?;
        selection.explain_emptiness();
        if !selectors.debug_dir.is_empty() {
            // Even a report that shows no names then says if the folder's files are from another build.
            selection.functions()?;
        }
        Ok(selection)
    }

    /// The whole trace.
    pub fn trace(&self) -> &'t Trace {
        self.trace
    }

    /// The names of the trace's code. The first call reads them.
    pub fn functions(&self) -> Result<&Functions<'t>> {
        if let Some(functions) = self.functions.get() {
            return Ok(functions);
        }
        let functions = Functions::load(self.trace, &self.debug_folders)?;
        Ok(self.functions.get_or_init(|| functions))
    }

    pub(crate) fn tracepoints(&self) -> &Tracepoints {
        self.tracepoints.get_or_init(|| Tracepoints::of_trace(self.trace))
    }

    /// The selected threads, in the order in which they began.
    pub fn threads(&self) -> impl Iterator<Item = &'t Thread> {
        self.trace.threads().iter().filter(|thread| self.windows[thread.id.index()].is_some())
    }

    /// Whether `--module` and `--function` choose a function. Without them, they choose all.
    pub fn has_function(&self, function: FunctionId) -> bool {
        self.code.as_ref().is_none_or(|code| code.functions[function.index()])
    }

    /// Whether a function's own instructions count, given that a [`Needs::Stack`](crate::Needs) walk offered them.
    pub(crate) fn counts_function(&self, function: FunctionId) -> bool {
        self.callees || self.has_function(function)
    }

    /// Whether each selected thread is selected in full.
    pub(crate) fn has_whole_threads(&self) -> bool {
        self.threads().all(|it| self.has_whole_window(it.id) && self.window(it.id) == (0..it.instructions))
    }

    /// Whether every instruction in a thread's window is selected.
    pub(crate) fn has_whole_window(&self, thread: ThreadId) -> bool {
        self.context.accepts_all_of(thread) && self.space == Space::All && self.code.is_none()
    }

    /// Whether a marker at this position lies in the snapshot that `--snapshot` chose. Without that, all do.
    pub(crate) fn is_in_snapshot(&self, thread: ThreadId, position: u64) -> bool {
        let holds = |window: &Range<u64>| {
            position == window.end || (window.start < position && position < window.end)
        };
        self.snapshot_windows.as_ref().is_none_or(|all| all[thread.index()].as_ref().is_some_and(holds))
    }

    pub(crate) fn has_address(&self, address: Address) -> bool {
        self.space == Space::All || address.is_kernel() == (self.space == Space::Kernel)
    }

    pub(crate) fn window(&self, thread: ThreadId) -> Range<u64> {
        self.windows[thread.index()].clone().unwrap_or_default()
    }

    pub(crate) fn notes(&self) -> Vec<String> {
        let warnings = self.functions.get().into_iter().flat_map(Functions::warnings);
        self.notes.iter().cloned().chain(warnings).collect()
    }

    /// Everything in these instructions of one thread, with the same debug files.
    pub(crate) fn excerpt(&self, thread: ThreadId, numbers: Range<u64>) -> Self {
        let mut windows = vec![None; self.windows.len()];
        windows[thread.index()] = Some(numbers);
        Self {
            functions: Arc::clone(&self.functions),
            ..Self::of_windows(self.trace, &self.debug_folders, windows)
        }
    }

    fn of_windows(trace: &'t Trace, debug_folders: &[PathBuf], windows: Vec<Option<Range<u64>>>) -> Self {
        Self {
            trace,
            debug_folders: debug_folders.to_vec(),
            functions: Arc::default(),
            tracepoints: OnceLock::new(),
            windows,
            snapshot_windows: None,
            context: ContextFilter::default(),
            space: Space::All,
            code: None,
            callees: false,
            notes: Vec::new(),
        }
    }

    fn choose_code(&mut self, selectors: &Selectors) -> Result<()> {
        if !selectors.module.is_empty() || !selectors.function.is_empty() {
            self.code = Some(NamedCode::find(self.functions()?, &selectors.module, &selectors.function)?);
        }
        ensure!(self.code.is_some() || !selectors.callees, "--callees needs --function or --module");
        (self.space, self.callees) = (selectors.space, selectors.callees);
        Ok(())
    }

    fn explain_emptiness(&mut self) {
        if self.code.as_ref().is_some_and(|code| !code.functions.contains(&true)) {
            self.notes.push("the function exists, but never ran".to_owned());
        }
        if self.space == Space::Kernel || self.context.wants_segments() {
            self.notes.extend(crate::reports::why_no_kernel_code(self.trace));
        }
    }
}

fn chosen_threads(trace: &Trace, selectors: &Selectors) -> Result<Vec<Option<Range<u64>>>> {
    let pid: fn(&Thread) -> i32 = |thread| thread.pid.0;
    let filters = [("pid", &selectors.pid, pid), ("tid", &selectors.tid, |thread| thread.tid.0)];
    for (what, wanted, id_of) in filters {
        if let Some(id) = wanted.iter().find(|&&id| !trace.threads().iter().any(|thread| id_of(thread) == id))
        {
            bail!("no thread in this trace has {what} {id}; `ptreport summary` lists them");
        }
    }
    let is_chosen = |thread| {
        filters.iter().all(|(_, wanted, id_of)| wanted.is_empty() || wanted.contains(&id_of(thread)))
    };
    Ok(trace.threads().iter().map(|thread| is_chosen(thread).then_some(0..thread.instructions)).collect())
}
