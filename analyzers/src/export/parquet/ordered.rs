//! The tables that follow each thread in order.

use std::path::Path;

use anyhow::Result;

use super::table::{Cell, Kind, Table};
use crate::linux::{call_name, is_error};
use crate::select::machine_name;
use crate::walk::{MadeCall, SyscallFollower};
use crate::{Analyzer, Needs, Place, Selection, Stretch};

pub(super) fn write_syscalls(selection: &Selection, folder: &Path) -> Result<()> {
    let columns = [
        ("thread", Kind::Number),
        ("n", Kind::Number),
        ("machine", Kind::Text),
        ("time", Kind::Number),
        ("name", Kind::Text),
        ("number", Kind::Number),
        ("arg0", Kind::Number),
        ("arg1", Kind::Number),
        ("arg2", Kind::Number),
        ("arg3", Kind::Number),
        ("arg4", Kind::Number),
        ("arg5", Kind::Number),
        ("ret", Kind::Number),
        ("failed", Kind::Flag),
        ("nanoseconds", Kind::Number),
        ("kernel_instructions", Kind::Number),
    ];
    let mut table = Table::create(folder, "syscalls", columns)?;
    let progress = selection.progress("Exporting syscalls", Needs::Markers);
    for thread in selection.threads() {
        let mut add = |made: MadeCall| {
            let argument = |index: usize| made.arguments.map(|all| all[index]).into();
            let if_timed = |value: u64| Cell::from((made.time.0 > 0).then_some(value));
            table.add([
                thread.id.0.into(),
                made.number.into(),
                Cell::Text(machine_name(selection.trace(), made.machine)),
                if_timed(made.time.0),
                Cell::Text(&call_name(made.call)),
                made.call.number.into(),
                argument(0),
                argument(1),
                argument(2),
                argument(3),
                argument(4),
                argument(5),
                made.result.map_or(Cell::Null, Cell::Number),
                made.result.map(is_error).map_or(Cell::Null, Cell::Flag),
                if_timed(made.cost.elapsed),
                made.kernel_instructions.into(),
            ])
        };
        let mut follower = SyscallFollower::new(selection, &mut add);
        selection.walk_with_progress(thread, Needs::Markers, &mut follower, &progress)?;
        follower.finish()?;
    }
    table.finish()
}

pub(super) fn write_runs(selection: &Selection, folder: &Path) -> Result<()> {
    let columns = [
        ("thread", Kind::Number),
        ("n", Kind::Number),
        ("instruction", Kind::Number),
        ("length", Kind::Number),
        ("taken", Kind::Flag),
    ];
    let mut runs = Runs(Table::create(folder, "runs", columns)?);
    let progress = selection.progress("Exporting runs", Needs::Threads);
    for thread in selection.threads() {
        selection.walk_with_progress(thread, Needs::Threads, &mut runs, &progress)?;
    }
    runs.0.finish()
}

struct Runs(Table<5>);

impl Analyzer for Runs {
    fn instructions(&mut self, stretch: &Stretch, place: &Place) -> Result<()> {
        let mut number = stretch.numbers().start;
        (0..stretch.times()).flat_map(|_| stretch.slices()).try_for_each(|slice| {
            let (start, length) = (number, u64::from(slice.ids.end - slice.ids.start));
            number += length;
            let (thread, first) = (place.thread.id.0.into(), slice.ids.start.into());
            self.0.add([thread, start.into(), first, length.into(), Cell::Flag(slice.taken)])
        })
    }
}
