//! Finds the names of fields' values in a tracepoint's print format, which is C after the preprocessor.

use crate::Meaning;

const DEEPEST_NESTING: usize = 64;
/// From the loosest to the tightest.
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

fn evaluate(text: &str) -> Option<u64> {
    let mut expression = Expression(text);
    expression.binary(0, 0).filter(|_| expression.0.trim().is_empty())
}

/// What is left of a constant expression.
struct Expression<'a>(&'a str);

impl Expression<'_> {
    fn take(&mut self, symbol: &str) -> bool {
        self.0.trim_start().strip_prefix(symbol).map(|rest| self.0 = rest).is_some()
    }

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
        let depth = Some(depth + 1).filter(|&depth| depth <= DEEPEST_NESTING)?;
        if self.take("-") {
            return self.operand(depth).map(u64::wrapping_neg);
        }
        if self.take("~") {
            return self.operand(depth).map(|value| !value);
        }
        if self.take("(") {
            let (inside, after) = self.0.split_once(')')?;
            let is_cast = inside.trim_start().starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
                && inside.chars().all(|c| is_in_word(c) || c == ' ')
                && after.trim_start().starts_with(|c: char| c == '(' || c.is_ascii_digit());
            if is_cast {
                self.0 = after;
                return self.operand(depth);
            }
            return self.binary(0, depth).filter(|_| self.take(")"));
        }
        let text = self.0.trim_start();
        let (word, rest) = text.split_at(text.find(|c| !is_in_word(c)).unwrap_or(text.len()));
        self.0 = rest;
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
