//! A kernel tracepoint, as its `format` file in tracefs describes it.

use anyhow::{Context, Result};
use ptrec_raw::TracepointHit;
use wildmatch::WildMatch;

use crate::suggest::unknown;
use crate::{Condition, Field, Meaning, Value, msr, print_format};

/// Where a field's bytes are.
#[derive(Clone, Copy, Debug)]
enum FieldLayout {
    /// They are the same in every record. A length of 0 reaches to the end.
    Fixed { offset: usize, length: usize },
    /// The field is a `__data_loc` or `__rel_loc`: at `offset`, two 16-bit numbers give the start and length of its bytes.
    /// The start counts from the record's start or, if it `is_relative`, from the end of those two numbers.
    Indirect { offset: usize, is_relative: bool },
}

/// How to read a tracepoint's records.
#[derive(Clone, Debug)]
pub struct Tracepoint {
    /// `system:event`.
    pub name: String,
    /// The number with which its records begin.
    pub id: u16,
    fields: Vec<(Field, FieldLayout)>,
}

impl Tracepoint {
    /// Reads a `format` file.
    pub fn parse(name: &str, format: &str) -> Result<Self> {
        let (declarations, print) = format.split_once("\nprint fmt:").unwrap_or((format, ""));
        let id = declarations.lines().find_map(|line| line.strip_prefix("ID:")?.trim().parse().ok());
        let id = id.with_context(|| format!("the format of {name} has no ID"))?;
        let tables = print_format::tables(print);
        let mut fields = Vec::new();
        for line in declarations.lines().filter_map(|line| line.trim_start().strip_prefix("field:")) {
            let (mut field, layout) =
                parse_field(line).with_context(|| format!("the format of {name} has a bad field: {line}"))?;
            if matches!(field.meaning, Meaning::Number | Meaning::Pointer) {
                let table = tables.iter().find(|(of, _)| *of == field.name).map(|(_, table)| table.clone());
                field.meaning = table.or_else(|| customary_meaning(name, &field)).unwrap_or(field.meaning);
            }
            fields.push((field, layout));
        }
        Ok(Self { name: name.to_owned(), id, fields })
    }

    /// The id of the tracepoint that wrote a record.
    pub fn id_of(record: &[u8]) -> Option<u16> {
        record.first_chunk().copied().map(u16::from_le_bytes)
    }

    /// The fields that a filter may name: its own, and then those of the thread in which it fired.
    pub fn filter_fields(&self) -> Vec<Field> {
        let int = |name| Field { bytes: 4, ..Field::new(name, Meaning::Number) };
        let of_thread = [int("tid"), int("cpu"), Field::new("comm", Meaning::Text)];
        self.fields.iter().map(|(field, _)| field.clone()).chain(of_thread).collect()
    }

    /// A condition on [`Self::filter_fields`], as the kernel takes it.
    pub fn kernel_filter(&self, mut condition: Condition) -> String {
        // The kernel's pid is a thread's id.
        if !self.has_field("tid") {
            condition.rename("tid", "common_pid");
        }
        condition.to_string()
    }

    /// Whether one of its own fields has this name.
    pub fn has_field(&self, name: &str) -> bool {
        self.fields.iter().any(|(field, _)| field.name == name)
    }

    /// Where a field lies in every record. `None` also if that differs between records.
    pub fn bytes_of(&self, name: &str) -> Option<std::ops::Range<usize>> {
        match self.fields.iter().find(|(field, _)| field.name == name)?.1 {
            FieldLayout::Fixed { offset, length } => Some(offset..offset + length),
            FieldLayout::Indirect { .. } => None,
        }
    }

    /// The value of one of its own fields.
    pub fn value(&self, name: &str, record: &[u8]) -> Option<Value> {
        self.fields
            .iter()
            .find(|(field, _)| field.name == name)
            .and_then(|(field, layout)| read(field, *layout, record))
    }

    /// The values in a record, without those that every tracepoint has.
    pub fn values<'a>(&'a self, record: &'a [u8]) -> impl Iterator<Item = (&'a Field, Value)> {
        let own = self.fields.iter().filter(|(field, _)| !field.name.starts_with("common_"));
        own.filter_map(|(field, layout)| Some((field, read(field, *layout, record)?)))
    }

    /// A hit as one line of text, such as `msr:write_msr msr=IA32_EFER val=SCE|LME`.
    pub fn describe(&self, hit: &TracepointHit) -> String {
        // A syscall's own tracepoint has the syscall in its name.
        let shown = self.values(&hit.data).filter(|(field, _)| field.name != "__syscall_nr");
        shown.fold(self.name.clone(), |text, (field, value)| {
            format!("{text} {}={}", field.name, self.text(field, &value, hit))
        })
    }

    /// A value as people read it.
    pub fn text(&self, field: &Field, value: &Value, hit: &TracepointHit) -> String {
        match value {
            Value::Text(text) => text.clone(),
            Value::Array(items) => {
                format!("[{}]", items.iter().map(|&item| field.digits(item)).collect::<Vec<_>>().join(","))
            }
            Value::Number(number) => {
                self.name_of(field, *number, hit).unwrap_or_else(|| field.digits(*number))
            }
        }
    }

    /// A number's own name, or else the names of an MSR's bits, or else the kernel symbol at that address.
    fn name_of(&self, field: &Field, number: i128, hit: &TracepointHit) -> Option<String> {
        let bits = || match self.values(&hit.data).find(|(field, _)| field.meaning == Meaning::Msr)? {
            (_, Value::Number(register)) if field.meaning == Meaning::MsrValue => {
                msr::bit_names(register as u32, number as u64)
            }
            _ => None,
        };
        let symbol = || {
            hit.symbols.iter().find(|(address, _)| address.0 == number as u64).map(|(_, name)| name.clone())
        };
        field.name_of(number).map(String::from).or_else(bits).or_else(symbol)
    }
}

/// Whether `-e` means this tracepoint by `system:event` or just `event`, in any case and with wildcards.
pub fn names_tracepoint(typed: &str, name: &str) -> bool {
    let typed: String = typed.split_whitespace().collect();
    let name = name.split_once(':').filter(|_| !typed.contains(':')).map_or(name, |(_, event)| event);
    WildMatch::new_case_insensitive(&typed).matches(name)
}

/// The error for an `-e` that names nothing. Its suggestions have a system only if it had one.
pub fn unknown_tracepoint<'a>(
    what: &str,
    typed: &str,
    known: impl Iterator<Item = &'a str>,
) -> anyhow::Error {
    let spelled =
        |name: &'a str| name.split_once(':').filter(|_| !typed.contains(':')).map_or(name, |it| it.1);
    unknown(what, typed.trim(), known.map(spelled))
}

/// Reads `char comm[16]; offset:8; size:16; signed:1;`.
fn parse_field(line: &str) -> Option<(Field, FieldLayout)> {
    let number = |key| line.split(';').find_map(|part| part.trim().strip_prefix(key)?.parse::<u16>().ok());
    let (offset, size) = (usize::from(number("offset:")?), usize::from(number("size:")?));
    let declaration = line.split(';').next()?.trim();
    let (declaration, length) = match declaration.strip_suffix(']').and_then(|it| it.split_once('[')) {
        Some((before, length)) => (before, Some(length)),
        None => (declaration, None),
    };
    let (kind, name) = declaration.rsplit_once([' ', '*'])?;
    let is_indirect = kind.starts_with("__data_loc") || kind.starts_with("__rel_loc");
    let is_scalar = |bytes: &usize| [1, 2, 4, 8].contains(bytes);
    let (meaning, bytes) = if length.is_none() && !is_indirect && is_scalar(&size) {
        (if declaration.contains('*') { Meaning::Pointer } else { Meaning::Number }, size)
    } else if kind.contains("char") && !kind.contains("unsigned") && !kind.contains('*') {
        (Meaning::Text, 1)
    } else {
        let item = length.and_then(|length| size.checked_div(length.parse().ok()?));
        (Meaning::Array, item.filter(is_scalar).unwrap_or(1))
    };
    let layout = if is_indirect {
        FieldLayout::Indirect { offset, is_relative: kind.starts_with("__rel_loc") }
    } else {
        FieldLayout::Fixed { offset, length: size }
    };
    Some((
        Field { name: name.to_owned(), meaning, bytes: bytes as u8, is_signed: number("signed:") == Some(1) },
        layout,
    ))
}

/// A field's meaning where the format does not give it, but its name and its tracepoint's name do.
fn customary_meaning(tracepoint: &str, field: &Field) -> Option<Meaning> {
    Some(match (tracepoint, field.name.as_str()) {
        ("msr:read_msr" | "msr:write_msr", "msr") | ("kvm:kvm_msr", "ecx") => Meaning::Msr,
        ("msr:read_msr" | "msr:write_msr", "val") | ("kvm:kvm_msr", "data") => Meaning::MsrValue,
        ("raw_syscalls:sys_enter" | "raw_syscalls:sys_exit", "id") | (_, "__syscall_nr") => Meaning::Syscall,
        (_, "sig") => Meaning::Signal,
        (_, name) if tracepoint.starts_with("syscalls:sys_enter_") && !name.starts_with("common_") => {
            Meaning::Argument
        }
        (_, "errno") => Meaning::Errno,
        (_, "ret" | "retval" | "err" | "error") if field.is_signed => Meaning::Result,
        (_, "address" | "addr" | "ip") => Meaning::Pointer,
        _ => return None,
    })
}

/// Gives `None` if the record is too short for the field.
fn read(field: &Field, layout: FieldLayout, record: &[u8]) -> Option<Value> {
    let bytes = match layout {
        FieldLayout::Fixed { offset, length: 0 } => record.get(offset..)?,
        FieldLayout::Fixed { offset, length } => record.get(offset..offset + length)?,
        FieldLayout::Indirect { offset, is_relative } => {
            let half = |at: usize| Some(usize::from(u16::from_le_bytes(*record.get(at..)?.first_chunk()?)));
            let start = half(offset)? + if is_relative { offset + 4 } else { 0 };
            record.get(start..start + half(offset + 2)?)?
        }
    };
    let number =
        |bytes: &[u8]| field.number(bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte)));
    Some(match field.meaning {
        Meaning::Text => {
            Value::Text(String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next()?).into_owned())
        }
        Meaning::Array => Value::Array(bytes.chunks(field.bytes.into()).map(number).collect()),
        _ => Value::Number(number(bytes)),
    })
}

#[cfg(test)]
mod tests {
    use ptrec_raw::Address;

    use super::*;

    fn described(name: &str, fields: &[(&str, u8, u8, u8)], print: &str, data: &[&[u8]]) -> String {
        let line = |(what, offset, size, signed): &(&str, u8, u8, u8)| {
            format!("\tfield:{what};\toffset:{offset};\tsize:{size};\tsigned:{signed};\n")
        };
        let format =
            format!("ID: 7\nformat:\n{}\nprint fmt: {print}\n", fields.iter().map(line).collect::<String>());
        let symbols = vec![(Address(u64::MAX - 15), "entry".to_owned())];
        Tracepoint::parse(name, &format).unwrap().describe(&TracepointHit {
            cpu: 0,
            data: data.concat(),
            stack: Vec::new(),
            symbols,
        })
    }

    #[test]
    fn fields_of_every_shape_are_read_and_named() {
        let fields = [
            ("u8 state", 0, 1, 0),
            ("u8 bits", 1, 1, 0),
            ("short ret", 2, 2, 1),
            ("__data_loc char[] path", 4, 4, 1),
            ("u16 pair[2]", 8, 4, 0),
            ("int beyond", 99, 4, 1),
        ];
        let print = r#""%s %s", __print_symbolic(REC->state, { 1, "ON" }, { LOST, "X" }, { (1 << 1), "OFF" }), __print_flags(REC->bits & 7, "|", { 1, "A" }, { 2, "B" })"#;
        let text =
            described("a:b", &fields, print, &[&[2, 0x13, 0xfe, 0xff, 12, 0, 3, 0, 1, 0, 0, 1], b"/x\0"]);
        assert_eq!(text, "a:b state=OFF bits=A|B|0x10 ret=-ENOENT path=/x pair=[1,256]");
    }

    #[test]
    fn a_syscalls_signal_is_named() {
        let text = described("syscalls:sys_enter_kill", &[("int sig", 0, 8, 0)], "", &[&15u64.to_le_bytes()]);
        assert_eq!(text, "syscalls:sys_enter_kill sig=SIGTERM");
    }

    #[test]
    fn an_msrs_value_is_shown_by_bit_or_symbol() {
        let write = |msr: u32, value: u64| {
            let fields = [("unsigned msr", 0, 4, 0), ("u64 val", 4, 8, 0)];
            described("msr:write_msr", &fields, "", &[&msr.to_le_bytes(), &value.to_le_bytes()])
        };
        assert_eq!(write(0xc000_0080, 0xd01), "msr:write_msr msr=IA32_EFER val=SCE|LME|LMA|NXE");
        assert_eq!(write(0xc000_0082, u64::MAX - 15), "msr:write_msr msr=IA32_LSTAR val=entry");
        assert_eq!(write(0x405, 1), "msr:write_msr msr=IA32_MC1_STATUS val=0x1");
        assert_eq!(write(0x1234_5678, 1), "msr:write_msr msr=0x12345678 val=0x1");
    }
}
