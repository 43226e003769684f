//! The tables that follow each thread in order.

use std::path::Path;

use anyhow::Result;

use super::table::{Cell, ColumnType, ParquetTable};
use crate::analysis::syscalls::{SyscallFollower, SyscallRecord};
use crate::facts::machine_name;
use crate::linux::{call_name, is_error};
use crate::{Analyzer, Needs, Selection, Stretch, ThreadContext, walk};

pub(super) fn write_syscalls(selection: &Selection, folder: &Path) -> Result<()> {
    let columns = [
        ("thread", ColumnType::Number),
        ("n", ColumnType::Number),
        ("machine", ColumnType::Text),
        ("time", ColumnType::Number),
        ("name", ColumnType::Text),
        ("number", ColumnType::Number),
        ("arg0", ColumnType::Number),
        ("arg1", ColumnType::Number),
        ("arg2", ColumnType::Number),
        ("arg3", ColumnType::Number),
        ("arg4", ColumnType::Number),
        ("arg5", ColumnType::Number),
        ("ret", ColumnType::Number),
        ("failed", ColumnType::Flag),
        ("nanoseconds", ColumnType::Number),
        ("kernel_instructions", ColumnType::Number),
    ];
    let mut table = ParquetTable::create(folder, "syscalls", columns)?;
    let progress = walk::progress(&selection.filter, "Exporting syscalls", Needs::Markers);
    for thread in selection.threads() {
        let mut add = |record: SyscallRecord| {
            let argument = |index: usize| record.arguments.map(|all| all[index]).into();
            let if_timed = |value: u64| Cell::from((record.time.0 > 0).then_some(value));
            table.add([
                thread.id.0.into(),
                record.number.into(),
                Cell::Text(machine_name(selection.trace(), record.machine)),
                if_timed(record.time.0),
                Cell::Text(&call_name(record.call)),
                record.call.number.into(),
                argument(0),
                argument(1),
                argument(2),
                argument(3),
                argument(4),
                argument(5),
                record.result.map_or(Cell::Null, Cell::Number),
                record.result.map(is_error).map_or(Cell::Null, Cell::Flag),
                if_timed(record.cost.elapsed),
                record.kernel_instructions.into(),
            ])
        };
        let mut follower = SyscallFollower::new(selection, &mut add);
        walk::one_thread(&selection.filter, thread, Needs::Markers, &mut follower, &progress)?;
        follower.finish()?;
    }
    table.finish()
}

pub(super) fn write_runs(selection: &Selection, folder: &Path) -> Result<()> {
    let columns = [
        ("thread", ColumnType::Number),
        ("n", ColumnType::Number),
        ("instruction", ColumnType::Number),
        ("length", ColumnType::Number),
        ("taken", ColumnType::Flag),
    ];
    let mut runs = Runs(ParquetTable::create(folder, "runs", columns)?);
    let progress = walk::progress(&selection.filter, "Exporting runs", Needs::Threads);
    for thread in selection.threads() {
        walk::one_thread(&selection.filter, thread, Needs::Threads, &mut runs, &progress)?;
    }
    runs.0.finish()
}

struct Runs(ParquetTable<5>);

impl Analyzer for Runs {
    fn instructions(&mut self, stretch: &Stretch, context: &ThreadContext) -> Result<()> {
        let mut number = stretch.numbers().start;
        (0..stretch.times()).flat_map(|_| stretch.slices()).try_for_each(|slice| {
            let start = number;
            let length = u64::from(slice.ids.end - slice.ids.start);
            number += length;
            let thread = context.thread.id.0;
            self.0.add([
                thread.into(),
                start.into(),
                slice.ids.start.into(),
                length.into(),
                Cell::Flag(slice.taken),
            ])
        })
    }
}
