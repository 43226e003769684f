//! Instructions and time per function.

use anyhow::Result;
use rustc_hash::FxHashMap;
use serde_json::json;

use super::{machine_column, row};
use crate::output::{Column, Report, Table, counted};
use crate::select::machine_name;
use crate::time::{Clock, Cost, Meter};
use crate::walk::RecorderShare;
use crate::{Analyzer, FunctionId, Needs, Place, Selection, StackChange, Stretch};

/// What a function cost, or its calls from one caller.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub own: Cost,
    /// With its callees. Time during which it is on the stack several times counts once.
    pub total: Cost,
    pub calls: u64,
    active: u32,
}

impl Tally {
    fn add(&mut self, other: &Self) {
        self.own += other.own;
        self.total += other.total;
        self.calls += other.calls;
    }

    /// The total grows by the meter's difference between the outermost entry and exit.
    #[inline]
    fn enter(&mut self, meter: Cost) {
        if self.active == 0 {
            self.total = self.total - meter;
        }
        self.active += 1;
    }

    #[inline]
    fn leave(&mut self, meter: Cost) {
        self.active -= 1;
        if self.active == 0 {
            self.total += meter;
        }
    }
}

pub struct Profile {
    /// By [`FunctionId`].
    pub functions: Vec<Tally>,
    /// By caller and callee.
    pub edges: FxHashMap<(FunctionId, FunctionId), Tally>,
}

struct Profiler {
    profile: Profile,
    keeps_edges: bool,
    meter: Meter,
    stack: Vec<FunctionId>,
    /// The first instruction of the latest call. The call counts if that is selected.
    call_at: Option<u64>,
}

impl Profiler {
    /// The edge to the top of the stack. A PLT stub has handed its caller on by the time that its target runs.
    #[inline]
    fn top_edge(&mut self) -> Option<&mut Tally> {
        let &[caller, callee] = self.stack.last_chunk().filter(|_| self.keeps_edges)?;
        Some(self.profile.edges.entry((caller, callee)).or_default())
    }
}

impl Analyzer for Profiler {
    #[inline]
    fn instructions(&mut self, stretch: &Stretch, place: &Place) -> Result<()> {
        let tally = &mut self.profile.functions[stretch.function().index()];
        tally.own += self.meter.add(stretch, place);
        if self.call_at.take() == Some(stretch.numbers().start) {
            tally.calls += 1;
            self.top_edge().into_iter().for_each(|edge| edge.calls += 1);
        }
        Ok(())
    }

    #[inline]
    fn stack_changed(&mut self, change: StackChange, number: u64) -> Result<()> {
        let meter = self.meter.total;
        match change {
            StackChange::Call(function) | StackChange::Resume(function) => {
                self.call_at = matches!(change, StackChange::Call(_)).then_some(number);
                self.stack.push(function);
                self.profile.functions[function.index()].enter(meter);
                self.top_edge().into_iter().for_each(|edge| edge.enter(meter));
            }
            StackChange::Return(function) | StackChange::Suspend(function) => {
                self.top_edge().into_iter().for_each(|edge| edge.leave(meter));
                self.profile.functions[function.index()].leave(meter);
                self.stack.pop();
            }
        }
        Ok(())
    }
}

impl Profile {
    pub fn of(selection: &Selection, keeps_edges: bool) -> Result<Self> {
        let count = selection.functions()?.all().len();
        let empty = || Self { functions: vec![Tally::default(); count], edges: FxHashMap::default() };
        let mut whole = empty();
        let begin = |thread: &ptrec_trace::Thread| {
            let meter = Meter::new(selection.trace(), thread.id)?;
            Ok(Profiler { profile: empty(), keeps_edges, meter, stack: Vec::new(), call_at: None })
        };
        selection.analyze(Needs::Stack, begin, |Profiler { profile, .. }| {
            whole.functions.iter_mut().zip(&profile.functions).for_each(|(sum, tally)| sum.add(tally));
            profile.edges.iter().for_each(|(edge, tally)| whole.edges.entry(*edge).or_default().add(tally));
            Ok(())
        })?;
        Ok(whole)
    }
}

pub fn report(selection: &Selection) -> Result<Report> {
    let shows_edges = selection.code.as_ref().is_some_and(|code| code.names_functions());
    let (functions, profile) = (selection.functions()?, Profile::of(selection, shows_edges)?);
    let clock = Clock::of(selection.trace())?;
    let all = || functions.all().iter().zip(&profile.functions);
    let shown = || {
        all().filter(|(function, tally)| {
            tally.total.instructions > 0 && selection.counts_function(function.id)
        })
    };
    let everything: u64 = all().map(|(_, tally)| tally.own.instructions).sum();
    let selected: u64 = shown().map(|(_, tally)| tally.own.instructions).sum();

    let columns = [
        Column::name("function"),
        Column::name("module"),
        Column::share("self", everything),
        Column::share("total", everything),
        Column::count("calls"),
        Column::text("kernel").in_text_if(false),
        Column::time("self_nanoseconds", "self time").in_text_if(clock.exists()),
    ];
    let rows = shown().map(|(function, Tally { own, total, calls, .. })| {
        let own_time = clock.exists().then_some(own.elapsed);
        let counts = json!([
            function.name,
            function.module,
            own.instructions,
            total.instructions,
            calls,
            function.is_kernel,
            own_time
        ]);
        let machine = machine_name(selection.trace(), function.machine);
        row(
            counts,
            clock.cells(*total).into_iter().chain([machine.into(), total.recorder_instructions.into()]),
        )
    });
    let has_recorder = shown().any(|(_, tally)| tally.total.recorder_instructions > 0);
    let recorder = Column::count("total_recorder_instructions").titled("recorder's").in_text_if(has_recorder);
    let last_columns = [machine_column(selection.trace()), recorder];
    let columns = [&columns[..], &clock.columns("total time"), &last_columns].concat();
    let table = Table::new(columns, rows).largest_first("self");
    let fields = json!({"instructions": selected, "clock": clock.to_json()});
    let mut report = Report::new(fields).with(table);
    report.heading.push(format!(
        "{} in {}",
        counted(selected, "instruction"),
        counted(shown().count() as u64, "function")
    ));
    report.remarks.extend(clock.exists().then(|| clock.note()));
    let for_recorder = shown().map(|(_, tally)| tally.own.recorder_instructions).sum();
    report.recorder = Some(RecorderShare::new(for_recorder, selected));

    for (key, title, is_callers) in
        [("callers", "Callers", true), ("callees", "Callees", false)].into_iter().filter(|_| shows_edges)
    {
        let mut others = FxHashMap::<FunctionId, Tally>::default();
        for (&(caller, callee), tally) in
            profile.edges.iter().filter(|(_, tally)| tally.total.instructions > 0)
        {
            let (own, other) = if is_callers { (callee, caller) } else { (caller, callee) };
            if selection.has_function(own) {
                others.entry(other).or_default().add(tally);
            }
        }
        let rows = others.iter().map(|(&id, tally)| {
            let function = functions.get(id);
            row(
                json!([function.name, function.module, tally.total.instructions, tally.calls]),
                clock.cells(tally.total),
            )
        });
        let columns = [
            Column::name("function"),
            Column::name("module"),
            Column::share("total", everything),
            Column::count("calls"),
        ];
        let table = Table::new([&columns[..], &clock.columns("time")].concat(), rows);
        report.tables.push(table.keyed(key).titled(title).largest_first("total"));
    }
    Ok(report)
}
