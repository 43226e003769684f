//! The language of `--filter`, such as `ret == ENOENT && arg0 != 3`.

use anyhow::{Context, Result, bail, ensure};
use ptrec_cli::parse_duration;

use crate::linux;
use crate::select::Pattern;

const DEEPEST_NESTING: usize = 64;

/// Longer symbols come first, so that each is read whole.
const SYMBOLS: [&str; 13] = ["&&", "||", "==", "!=", "<=", ">=", "<", ">", "=", "&", "!", "(", ")"];

const FIELDS: [(&str, Field); 16] = [
    ("name", Field::Number),
    ("nr", Field::Number),
    ("number", Field::Number),
    ("ret", Field::Result),
    ("errno", Field::Errno),
    ("arg0", Field::Argument(0)),
    ("arg1", Field::Argument(1)),
    ("arg2", Field::Argument(2)),
    ("arg3", Field::Argument(3)),
    ("arg4", Field::Argument(4)),
    ("arg5", Field::Argument(5)),
    ("signal", Field::Signal),
    ("sig", Field::Signal),
    ("pid", Field::Pid),
    ("tid", Field::Tid),
    ("duration", Field::Duration),
];

const CONSTANTS: [(&str, i64); 21] = [
    ("AT_FDCWD", -100),
    ("O_RDONLY", 0),
    ("O_WRONLY", 1),
    ("O_RDWR", 2),
    ("O_CREAT", 0x40),
    ("O_EXCL", 0x80),
    ("O_TRUNC", 0x200),
    ("O_APPEND", 0x400),
    ("O_NONBLOCK", 0x800),
    ("O_DIRECTORY", 0x1_0000),
    ("O_CLOEXEC", 0x8_0000),
    ("PROT_NONE", 0),
    ("PROT_READ", 1),
    ("PROT_WRITE", 2),
    ("PROT_EXEC", 4),
    ("MAP_SHARED", 1),
    ("MAP_PRIVATE", 2),
    ("MAP_FIXED", 0x10),
    ("MAP_ANONYMOUS", 0x20),
    ("CLONE_VM", 0x100),
    ("CLONE_THREAD", 0x1_0000),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Field {
    Number,
    Result,
    Errno,
    Argument(usize),
    Signal,
    Pid,
    Tid,
    Duration,
}

#[derive(Debug)]
pub(super) enum Filter {
    Any(Vec<Filter>),
    All(Vec<Filter>),
    Not(Box<Filter>),
    Compare(Field, fn(i64, i64) -> bool, i64),
}

impl Filter {
    pub fn parse(text: &str) -> Result<Self> {
        let mut parser = Parser { rest: text };
        let parsed = parser.any(0).and_then(|filter| match parser.next() {
            None => Ok(filter),
            Some(token) => bail!("expected && or ||, and found '{token}'"),
        });
        parsed.context("--filter")
    }

    /// A comparison with a field that the event lacks is false.
    pub fn accepts(&self, value_of: &impl Fn(Field) -> Option<i64>) -> bool {
        match self {
            Self::Any(filters) => filters.iter().any(|filter| filter.accepts(value_of)),
            Self::All(filters) => filters.iter().all(|filter| filter.accepts(value_of)),
            Self::Not(filter) => !filter.accepts(value_of),
            &Self::Compare(field, holds, constant) => value_of(field).is_some_and(|value| {
                // An `int` argument fills only half of its register.
                let narrow =
                    u32::try_from(value).ok().filter(|_| constant < 0 && matches!(field, Field::Argument(_)));
                holds(narrow.map_or(value, |low| low.cast_signed().into()), constant)
            }),
        }
    }
}

#[derive(Clone, Copy)]
struct Parser<'a> {
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn next(&mut self) -> Option<&'a str> {
        let text = self.rest.trim_start();
        let symbol_at = |index: usize| SYMBOLS.iter().find(|symbol| text[index..].starts_with(**symbol));
        let ends_word = |&(index, c): &(usize, char)| c.is_whitespace() || symbol_at(index).is_some();
        let word_length = || text.char_indices().find(ends_word).map_or(text.len(), |(index, _)| index);
        let (token, rest) = text.split_at(symbol_at(0).map_or_else(word_length, |symbol| symbol.len()));
        self.rest = rest;
        Some(token).filter(|token| !token.is_empty())
    }

    fn take(&mut self, spellings: &[&str]) -> bool {
        let mut ahead = *self;
        let is_next =
            ahead.next().is_some_and(|token| spellings.iter().any(|it| it.eq_ignore_ascii_case(token)));
        if is_next {
            *self = ahead;
        }
        is_next
    }

    fn any(&mut self, depth: usize) -> Result<Filter> {
        let mut alternatives = Vec::new();
        while alternatives.is_empty() || self.take(&["||", "or"]) {
            let mut conditions = vec![self.condition(depth)?];
            while self.take(&["&&", "and"]) {
                conditions.push(self.condition(depth)?);
            }
            alternatives.push(Filter::All(conditions));
        }
        Ok(Filter::Any(alternatives))
    }

    fn condition(&mut self, depth: usize) -> Result<Filter> {
        ensure!(depth <= DEEPEST_NESTING, "it is nested more than {DEEPEST_NESTING} deep");
        if self.take(&["!", "not"]) {
            return Ok(Filter::Not(Box::new(self.condition(depth + 1)?)));
        }
        if self.take(&["("]) {
            let inner = self.any(depth + 1)?;
            ensure!(self.take(&[")"]), "a ) is missing");
            return Ok(inner);
        }
        let name = self.next().context("it ends where a field should follow, as in 'ret == ENOENT'")?;
        let field = FIELDS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        let &(_, field) = field.ok_or_else(|| Pattern::new(name).unknown("field", FIELDS.map(|it| it.0)))?;
        let holds: fn(i64, i64) -> bool = match self.next() {
            Some("==" | "=") => |a, b| a == b,
            Some("!=") => |a, b| a != b,
            Some("<") => |a, b| a < b,
            Some("<=") => |a, b| a <= b,
            Some(">") => |a, b| a > b,
            Some(">=") => |a, b| a >= b,
            Some("&") => |a, b| a & b != 0,
            _ => bail!("expected one of == != < <= > >= & after {name}"),
        };
        let value = self.next().with_context(|| format!("it ends where a value for {name} should follow"))?;
        Ok(Filter::Compare(field, holds, constant(value.trim_matches(['"', '\'']), field)?))
    }
}

fn constant(text: &str, field: Field) -> Result<i64> {
    if field == Field::Duration {
        return Ok(parse_duration(text)
            .map_err(anyhow::Error::msg)?
            .as_nanos()
            .try_into()
            .unwrap_or(i64::MAX));
    }
    let (sign, magnitude) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
    let digits = magnitude.to_lowercase().replace('_', "");
    let number = digits.strip_prefix("0x").map_or_else(|| digits.parse(), |hex| u64::from_str_radix(hex, 16));
    if let Ok(number) = number {
        return Ok(number.cast_signed().wrapping_mul(sign));
    }
    let errors = linux::errors()
        .map(|(name, result)| (name.into(), if field == Field::Result { result } else { -result }));
    let signals = linux::signals().map(|(name, number)| (name, number.into()));
    let syscalls = linux::syscalls()
        .filter(|it| it.0 == ptrec_trace::Abi::X86_64)
        .map(|(_, number, name)| (name.into(), number.into()));
    let known: Vec<(std::borrow::Cow<str>, i64)> = match field {
        Field::Number => syscalls.collect(),
        Field::Result | Field::Errno => errors.collect(),
        Field::Signal => signals.collect(),
        _ => CONSTANTS.into_iter().map(|(name, value)| (name.into(), value)).chain(signals).collect(),
    };
    let found = known.iter().find(|(name, _)| name.eq_ignore_ascii_case(magnitude));
    found
        .map(|(_, value)| *value)
        .ok_or_else(|| Pattern::new(magnitude).unknown("value of that field", known.iter().map(|it| &*it.0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn accepts(filter: &str) -> bool {
        Filter::parse(filter).unwrap().accepts(&|field| match field {
            Field::Number => Some(257),
            Field::Result => Some(-2),
            Field::Errno => Some(2),
            Field::Argument(0) => Some(0xffff_ff9c),
            Field::Argument(2) => Some(0x8_0000),
            Field::Duration => Some(1500),
            _ => None,
        })
    }

    #[test]
    fn names_numbers_and_precedence() {
        for filter in [
            "ret == ENOENT && arg0 != 3",
            "RET=-enoent",
            "errno == ENOENT and name == \"openat\"",
            "arg0==AT_FDCWD&&arg2&O_CLOEXEC",
            "ret > 0 && ret < 0 || arg2 == 0x80000",
            "!(ret >= 0 || duration < 1.5us)",
        ] {
            assert!(accepts(filter), "{filter}");
        }
        for filter in ["ret > 0 && (ret < 0 || arg2 == 0x80000)", "signal != SIGINT", "arg2 & O_CREAT"] {
            assert!(!accepts(filter), "{filter}");
        }
    }

    #[test]
    fn mistakes_are_named() {
        let error = |filter: &str| format!("{:#}", Filter::parse(filter).unwrap_err());
        assert!(error("ret == ENOENTT").contains("ENOENT,"));
        assert!(error("rett == 1").contains("ret,"));
        assert!(error("(ret == 1").contains("missing"));
        assert!(error("ret == 1 arg0").contains("expected &&"));
        assert!(error(&"(".repeat(100_000)).contains("nested"));
    }
}
