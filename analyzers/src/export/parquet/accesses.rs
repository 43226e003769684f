//! The table of accesses.

use std::path::Path;

use anyhow::Result;
use ptrec_trace::operand::OperandTable;
use ptrec_trace::{Access, Thread};

use super::table::{Cell, ColumnType, ParquetTable};
use crate::{Analyzer, Needs, Retired, Selection, Stretch, ThreadContext, walk};

pub(super) fn write(selection: &Selection, operands: &OperandTable, folder: &Path) -> Result<()> {
    let columns = [
        ("thread", ColumnType::Number),
        ("n", ColumnType::Ascending),
        ("instruction", ColumnType::Number),
        ("kind", ColumnType::Text),
        ("address", ColumnType::Address),
        ("size", ColumnType::Number),
        ("element_size", ColumnType::Number),
        ("descending", ColumnType::Flag),
        ("inexact", ColumnType::Flag),
    ];
    let mut rows = Rows { table: ParquetTable::create(folder, "accesses", columns)?, operands };
    let progress = walk::progress(&selection.filter, "Exporting accesses", Needs::Threads);
    for thread in selection.threads() {
        walk::one_thread(&selection.filter, thread, Needs::Threads, &mut rows, &progress)?;
    }
    rows.table.finish()
}

struct Rows<'a> {
    table: ParquetTable<9>,
    operands: &'a OperandTable,
}

impl Rows<'_> {
    /// Without an access, the row says that the instruction's are not known.
    #[inline]
    fn add(&mut self, thread: &Thread, retired: &Retired, access: Option<Access>) -> Result<()> {
        self.table.add([
            thread.id.0.into(),
            retired.number.into(),
            retired.id.0.into(),
            access.map_or(Cell::Null, |it| Cell::Word(it.kind.name())),
            access.map(|it| it.address.0).into(),
            access.map(|it| it.size).into(),
            access.map(|it| it.element_size).into(),
            access.map_or(Cell::Null, |it| Cell::Flag(it.descending)),
            access.map_or(Cell::Null, |it| Cell::Flag(it.inexact)),
        ])
    }
}

impl Analyzer for Rows<'_> {
    fn wants_accesses(&self) -> bool {
        true
    }

    fn instructions(&mut self, stretch: &Stretch, context: &ThreadContext) -> Result<()> {
        if stretch.lacks_addresses() {
            let operands = self.operands;
            let mut with_operands = stretch.instructions().filter(|it| !operands.of(it.id).is_empty());
            return with_operands.try_for_each(|retired| self.add(context.thread, &retired, None));
        }
        stretch.accesses().try_for_each(|(retired, access)| self.add(context.thread, &retired, Some(access)))
    }
}
