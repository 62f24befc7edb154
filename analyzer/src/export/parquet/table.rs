//! Writes rows to a Parquet file, holding one row group at a time.

use std::io::{self, Write};
use std::sync::Arc;

use parquet::basic::{Compression, Encoding};
use parquet::data_type::{BoolType, ByteArray, ByteArrayType, Int64Type};
use parquet::errors::ParquetError;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use crate::export::signed;

const GROUP_ROWS: usize = 1 << 17;

/// Every column may hold nulls. Integers are signed, as Spark has no others.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Type {
    Integer,
    /// An integer that is close to the one before it.
    Drifting,
    Text,
    Boolean,
}

pub enum Cell {
    Null,
    Integer(i64),
    Text(ByteArray),
    Boolean(bool),
}

impl From<u64> for Cell {
    fn from(value: u64) -> Cell {
        Cell::Integer(signed(value))
    }
}

impl From<u32> for Cell {
    fn from(value: u32) -> Cell {
        Cell::Integer(value.into())
    }
}

impl From<&str> for Cell {
    fn from(text: &str) -> Cell {
        Cell::Text(text.into())
    }
}

/// Text that many rows share, without copying it.
impl From<&ByteArray> for Cell {
    fn from(text: &ByteArray) -> Cell {
        Cell::Text(text.clone())
    }
}

impl<T: Into<Cell>> From<Option<T>> for Cell {
    fn from(value: Option<T>) -> Cell {
        value.map_or(Cell::Null, Into::into)
    }
}

#[derive(Default)]
struct Column {
    /// For each row, 1 if it has a value.
    present: Vec<i16>,
    integers: Vec<i64>,
    texts: Vec<ByteArray>,
    booleans: Vec<bool>,
}

pub struct Table<W: Write + Send, const N: usize> {
    file: SerializedFileWriter<W>,
    types: [Type; N],
    columns: [Column; N],
}

/// Keeps an error of the output itself as it was.
fn io_error(error: ParquetError) -> io::Error {
    match error {
        ParquetError::External(cause) => cause.downcast().map_or_else(io::Error::other, |own| *own),
        other => io::Error::other(other),
    }
}

impl<W: Write + Send, const N: usize> Table<W, N> {
    pub fn new(out: W, columns: [(&str, Type); N]) -> io::Result<Self> {
        let mut properties = WriterProperties::builder().set_compression(Compression::SNAPPY);
        let mut fields = String::new();
        for (name, kind) in columns {
            fields += &match kind {
                Type::Integer | Type::Drifting => format!("optional int64 {name};"),
                Type::Text => format!("optional binary {name} (STRING);"),
                Type::Boolean => format!("optional boolean {name};"),
            };
            if kind == Type::Drifting {
                properties = properties
                    .set_column_dictionary_enabled(name.into(), false)
                    .set_column_encoding(name.into(), Encoding::DELTA_BINARY_PACKED);
            }
        }
        let schema =
            parse_message_type(&format!("message poolscope {{ {fields} }}")).map_err(io_error)?;
        let file = SerializedFileWriter::new(out, Arc::new(schema), Arc::new(properties.build()));
        let types = columns.map(|column| column.1);
        Ok(Table {
            file: file.map_err(io_error)?,
            types,
            columns: types.map(|_| Column::default()),
        })
    }

    pub fn row(&mut self, cells: [Cell; N]) -> io::Result<()> {
        for (column, cell) in self.columns.iter_mut().zip(cells) {
            column.present.push(i16::from(!matches!(cell, Cell::Null)));
            match cell {
                Cell::Null => {}
                Cell::Integer(value) => column.integers.push(value),
                Cell::Text(text) => column.texts.push(text),
                Cell::Boolean(value) => column.booleans.push(value),
            }
        }
        if self.columns[0].present.len() >= GROUP_ROWS {
            self.flush().map_err(io_error)?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<(), ParquetError> {
        if self.columns[0].present.is_empty() {
            return Ok(());
        }
        let mut group = self.file.next_row_group()?;
        for (column, kind) in self.columns.iter_mut().zip(self.types) {
            let Some(mut writer) = group.next_column()? else { break };
            let Column { present, integers, texts, booleans } = column;
            let levels = Some(&present[..]);
            match kind {
                Type::Text => writer.typed::<ByteArrayType>().write_batch(texts, levels, None),
                Type::Boolean => writer.typed::<BoolType>().write_batch(booleans, levels, None),
                _ => writer.typed::<Int64Type>().write_batch(integers, levels, None),
            }?;
            writer.close()?;
            present.clear();
            integers.clear();
            texts.clear();
            booleans.clear();
        }
        group.close().map(drop)
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.flush().and_then(|()| self.file.close()).map(drop).map_err(io_error)
    }
}
