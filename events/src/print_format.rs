//! Finds the names of fields' values in a tracepoint's print format, which is C after the preprocessor.
//!
//! The kernel shows `state=OFF` where a record holds 2 because the format has a call such as
//! `__print_symbolic(REC->state, { 1, "ON" }, { (1 << 1), "OFF" })`. Only these tables are read, and not the rest of the
//! format. A table that is not understood is skipped, and its field is shown as a number.

use crate::Meaning;

/// The evaluator recurses, so deeper nesting could overflow the stack.
const DEEPEST_NESTING: usize = 64;
/// C's binary operators by precedence, from the loosest to the tightest.
const OPERATORS: [&[&str]; 6] = [&["|"], &["^"], &["&"], &["<<", ">>"], &["+", "-"], &["*"]];

/// The fields that are printed by a table, with their tables.
pub(crate) fn tables(format: &str) -> Vec<(&str, Meaning)> {
    format.split("__print_").skip(1).filter_map(table).collect()
}

/// Reads `symbolic(REC->field, {1, "ONE"}, ...)` or `flags(REC->field, "|", {1, "ONE"}, ...)`.
fn table(call: &str) -> Option<(&str, Meaning)> {
    let (function, arguments) = call.split_once('(')?;
    let (subject, mut rest) = arguments.split_once(',')?;
    let (before, after) = subject.split_once("REC->")?;
    let (field, operation) = after.split_at(after.find(|c| !is_in_word(c)).unwrap_or(after.len()));
    // The table is of the field's own values only if the field is at most masked.
    let operation = operation.trim_start_matches([' ', ')']);
    if before.contains(['-', '~']) || !(operation.is_empty() || operation.starts_with('&')) {
        return None;
    }
    let is_flags = function.starts_with("flags");
    if is_flags {
        // Skip the quoted separator.
        rest = rest.splitn(3, '"').nth(2)?;
    }
    let mut entries = Vec::new();
    while let Some((entry, after)) =
        rest.trim_start_matches([' ', ',']).strip_prefix('{').and_then(|it| it.split_once('}'))
    {
        rest = after;
        // Names that the kernel left unresolved have no value.
        if let Some((value, name)) = entry.split_once(',')
            && let Some((name, value)) = name.split('"').nth(1).zip(evaluate(value))
        {
            entries.push((name.to_owned(), value));
        }
    }
    let is_table = !entries.is_empty() && (is_flags || function.starts_with("symbolic"));
    is_table.then_some((field, if is_flags { Meaning::Flags(entries) } else { Meaning::Symbols(entries) }))
}

fn is_in_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// The value of a constant expression in C.
fn evaluate(text: &str) -> Option<u64> {
    let mut evaluator = Evaluator { rest: text };
    evaluator.binary(0, 0).filter(|_| evaluator.rest.trim().is_empty())
}

/// Evaluates a constant expression by recursive descent.
struct Evaluator<'a> {
    rest: &'a str,
}

impl Evaluator<'_> {
    fn take(&mut self, symbol: &str) -> bool {
        let Some(rest) = self.rest.trim_start().strip_prefix(symbol) else { return false };
        self.rest = rest;
        true
    }

    /// Reads an expression whose operators bind at least as tightly as those at `level` in [`OPERATORS`].
    fn binary(&mut self, level: usize, depth: usize) -> Option<u64> {
        let Some(operators) = OPERATORS.get(level) else { return self.operand(depth) };
        let mut left = self.binary(level + 1, depth)?;
        while let Some(&operator) = operators.iter().find(|operator| self.take(operator)) {
            let right = self.binary(level + 1, depth)?;
            left = match operator {
                "|" => left | right,
                "^" => left ^ right,
                "&" => left & right,
                "<<" => left.checked_shl(right.try_into().ok()?)?,
                ">>" => left.checked_shr(right.try_into().ok()?)?,
                "+" => left.wrapping_add(right),
                "-" => left.wrapping_sub(right),
                _ => left.wrapping_mul(right),
            };
        }
        Some(left)
    }

    fn operand(&mut self, depth: usize) -> Option<u64> {
        if depth >= DEEPEST_NESTING {
            return None;
        }
        let depth = depth + 1;
        if self.take("-") {
            return self.operand(depth).map(u64::wrapping_neg);
        }
        if self.take("~") {
            return self.operand(depth).map(|value| !value);
        }
        if self.take("(") {
            let (inside, after) = self.rest.split_once(')')?;
            // A cast, such as `(unsigned long)1`, has only words inside and an operand after it. It is ignored.
            let is_cast = inside.trim_start().starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
                && inside.chars().all(|c| is_in_word(c) || c == ' ')
                && after.trim_start().starts_with(|c: char| c == '(' || c.is_ascii_digit());
            if is_cast {
                self.rest = after;
                return self.operand(depth);
            }
            return self.binary(0, depth).filter(|_| self.take(")"));
        }
        self.number()
    }

    /// Reads a literal in hex, octal or decimal, with any suffix for its type.
    fn number(&mut self) -> Option<u64> {
        let text = self.rest.trim_start();
        let (word, rest) = text.split_at(text.find(|c| !is_in_word(c)).unwrap_or(text.len()));
        self.rest = rest;
        let word = word.to_lowercase();
        let digits = word.trim_end_matches(['u', 'l']);
        match digits.strip_prefix("0x") {
            Some(hex) => u64::from_str_radix(hex, 16).ok(),
            None => u64::from_str_radix(digits, if digits.starts_with('0') { 8 } else { 10 }).ok(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn constants_are_evaluated_as_c_does() {
        assert_eq!(
            evaluate("( unsigned long)((( bits_t)(0x400u|0x800u)) & ~(( bits_t)0x400u))"),
            Some(0x800)
        );
        assert_eq!(evaluate("1UL << 2 + 1 | 010 * 2"), Some(24));
        assert_eq!(evaluate("(UNRESOLVED) - 1"), None);
        assert_eq!(evaluate(&"(".repeat(10_000)), None);
    }
}
