//! Names for addresses in the running kernel's code.

use std::ops::Range;

use ptrec_raw::{Address, StackFrame};

use crate::perf::code::Kallsyms;

/// Symbols have no sizes, so the last one of each module is taken to be at most this long.
const LONGEST_FUNCTION: u64 = 32 << 10;

/// Empty where the kernel hides its addresses.
#[derive(Default)]
pub struct KernelNames {
    lines: String,
    /// Each symbol's address, and the place of its name and module in `lines`. In order.
    symbols: Vec<(Address, Range<usize>)>,
}

impl KernelNames {
    pub fn read() -> Self {
        Kallsyms::read().map_or_else(|_| Self::default(), |symbols| Self::parse(symbols.code_lines()))
    }

    fn parse(lines: String) -> Self {
        let (mut symbols, mut start) = (Vec::new(), 0);
        for line in lines.split_inclusive('\n') {
            let address = line.get(..16).and_then(|hex| u64::from_str_radix(hex, 16).ok()).map(Address);
            symbols
                .extend(address.filter(|it| it.is_kernel()).map(|it| (it, start + 19..start + line.len())));
            start += line.len();
        }
        symbols.sort_by_key(|symbol| symbol.0);
        Self { lines, symbols }
    }

    /// `name`, or `name+0x12`.
    pub fn symbol(&self, address: Address) -> Option<String> {
        let (name, offset, _) = self.around(address)?;
        Some(if offset == 0 { name.to_owned() } else { format!("{name}+{offset:#x}") })
    }

    /// The frame that goes on at `address`, and runs the instruction at `inside`.
    pub fn frame(&self, address: Address, inside: Address) -> StackFrame {
        let (function, _, module) = self.around(inside).unwrap_or(("", 0, "[kernel]"));
        StackFrame { address, function: function.to_owned(), module: module.to_owned() }
    }

    fn around(&self, address: Address) -> Option<(&str, u64, &str)> {
        let (start, text) = self.symbols[..self.symbols.partition_point(|it| it.0 <= address)].last()?;
        let mut words = self.lines.get(text.clone())?.split_ascii_whitespace();
        let (name, offset) = (words.next()?, address.0 - start.0);
        let is_code = offset < LONGEST_FUNCTION && !["_etext", "_einittext"].contains(&name);
        is_code.then(|| (name, offset, words.next().unwrap_or("[kernel]")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_addresses_in_code_have_names() {
        let lines = "ffffffffc0000000 t probe\t[card]\nffffffff81000000 T start\nffffffff81000100 T _etext\n";
        let names = KernelNames::parse(lines.to_owned());
        assert_eq!(names.symbol(Address(0xffff_ffff_8100_0012)).unwrap(), "start+0x12");
        assert_eq!(names.frame(Address(0), Address(0xffff_ffff_c000_0001)).module, "[card]");
        for outside in [0x1000, 0xffff_ffff_8100_0108, u64::MAX] {
            assert_eq!(names.symbol(Address(outside)), None);
        }
    }
}
