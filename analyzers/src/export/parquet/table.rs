//! One Parquet file, written row by row.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail};
use parquet::basic::{Compression, Encoding};
use parquet::column::writer::ColumnWriter;
use parquet::data_type::ByteArray;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use crate::output::create_private;

const ROWS_IN_A_GROUP: usize = 1 << 18;

/// A column's type.
#[derive(Clone, Copy)]
pub enum ColumnType {
    Number,
    /// A number that mostly grows by little from row to row.
    Ascending,
    Address,
    Flag,
    Text,
}

pub enum Cell<'a> {
    Null,
    Number(i64),
    Flag(bool),
    Text(&'a str),
    /// Text that need not be copied, which matters in a table with a row for each access.
    Word(&'static str),
}

impl From<u64> for Cell<'_> {
    fn from(number: u64) -> Self {
        Self::Number(number.cast_signed())
    }
}

impl From<u32> for Cell<'_> {
    fn from(number: u32) -> Self {
        Self::Number(number.into())
    }
}

impl From<i32> for Cell<'_> {
    fn from(number: i32) -> Self {
        Self::Number(number.into())
    }
}

impl<T: Into<Self>> From<Option<T>> for Cell<'_> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, T::into)
    }
}

/// A column's part of the next row group. Only the list of its own type is used.
#[derive(Default)]
struct Values {
    /// For each row, 1 if it has a value.
    presence: Vec<i16>,
    numbers: Vec<i64>,
    flags: Vec<bool>,
    texts: Vec<ByteArray>,
}

pub struct ParquetTable<const COLUMNS: usize> {
    file: SerializedFileWriter<File>,
    columns: [Values; COLUMNS],
    waiting: usize,
}

impl<const COLUMNS: usize> ParquetTable<COLUMNS> {
    pub fn create(folder: &Path, name: &str, columns: [(&str, ColumnType); COLUMNS]) -> Result<Self> {
        let fields = columns.map(|(name, kind)| match kind {
            ColumnType::Number | ColumnType::Ascending => format!("optional int64 {name};"),
            ColumnType::Address => format!("optional int64 {name} (INTEGER(64, false));"),
            ColumnType::Flag => format!("optional boolean {name};"),
            ColumnType::Text => format!("optional binary {name} (STRING);"),
        });
        let schema = parse_message_type(&format!("message {name} {{ {} }}", fields.join(" ")))?;
        let mut properties =
            WriterProperties::builder().set_compression(Compression::ZSTD(Default::default()));
        for (name, _) in columns.into_iter().filter(|(_, kind)| matches!(kind, ColumnType::Ascending)) {
            properties = properties
                .set_column_dictionary_enabled(name.into(), false)
                .set_column_encoding(name.into(), Encoding::DELTA_BINARY_PACKED);
        }
        let file = create_private(&folder.join(format!("{name}.parquet")))?;
        let file = SerializedFileWriter::new(file, Arc::new(schema), Arc::new(properties.build()))?;
        Ok(Self { file, columns: columns.map(|_| Values::default()), waiting: 0 })
    }

    #[inline]
    pub fn add(&mut self, row: [Cell; COLUMNS]) -> Result<()> {
        for (column, cell) in self.columns.iter_mut().zip(row) {
            column.presence.push(i16::from(!matches!(cell, Cell::Null)));
            match cell {
                Cell::Null => {}
                Cell::Number(number) => column.numbers.push(number),
                Cell::Flag(flag) => column.flags.push(flag),
                Cell::Text(text) => column.texts.push(text.into()),
                Cell::Word(word) => {
                    let mut text = ByteArray::new();
                    text.set_data(word.into());
                    column.texts.push(text);
                }
            }
        }
        self.waiting += 1;
        if self.waiting < ROWS_IN_A_GROUP { Ok(()) } else { self.write_group() }
    }

    pub fn finish(mut self) -> Result<()> {
        if self.waiting > 0 {
            self.write_group()?;
        }
        Ok(self.file.close().map(drop)?)
    }

    fn write_group(&mut self) -> Result<()> {
        let mut group = self.file.next_row_group()?;
        for Values { presence, numbers, flags, texts } in self.columns.iter_mut().map(std::mem::take) {
            let Some(mut column) = group.next_column()? else { bail!("the table lacks a column") };
            match column.untyped() {
                ColumnWriter::Int64ColumnWriter(it) => it.write_batch(&numbers, Some(&presence), None),
                ColumnWriter::BoolColumnWriter(it) => it.write_batch(&flags, Some(&presence), None),
                ColumnWriter::ByteArrayColumnWriter(it) => it.write_batch(&texts, Some(&presence), None),
                _ => bail!("a column has a type that is never written"),
            }?;
            column.close()?;
        }
        self.waiting = 0;
        Ok(group.close().map(drop)?)
    }
}
