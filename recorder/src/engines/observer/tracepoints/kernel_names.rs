//! Names for addresses in the running kernel's code.

use std::ops::Range;

use ptrec_raw::{Address, StackFrame};

use crate::perf::code::Kallsyms;

/// Symbols have no sizes, so the last one of each module is taken to be at most this long.
const LONGEST_FUNCTION: u64 = 32 << 10;

/// A line of `/proc/kallsyms` begins with this many hex digits.
const ADDRESS_DIGITS: usize = 16;
/// The name follows them after the symbol's type, which is one letter between spaces.
const NAME_COLUMN: usize = ADDRESS_DIGITS + 3;
const KERNEL_MODULE: &str = "[kernel]";

/// Empty where the kernel hides its addresses.
#[derive(Default)]
pub struct KernelNames {
    lines: String,
    /// Each symbol's address, and the indices of its name and module in `lines`. In order of address.
    symbols: Vec<(Address, Range<usize>)>,
}

/// Where in the kernel's code an address is.
struct SymbolOffset<'a> {
    name: &'a str,
    offset: u64,
    module: &'a str,
}

impl KernelNames {
    pub fn read() -> Self {
        Kallsyms::read().map_or_else(|_| Self::default(), |symbols| Self::parse(symbols.code_lines()))
    }

    fn parse(lines: String) -> Self {
        let mut symbols = Vec::new();
        let mut start = 0;
        for line in lines.split_inclusive('\n') {
            let address = line.get(..ADDRESS_DIGITS).and_then(|hex| u64::from_str_radix(hex, 16).ok());
            if let Some(address) = address.map(Address).filter(|address| address.is_kernel()) {
                symbols.push((address, start + NAME_COLUMN..start + line.len()));
            }
            start += line.len();
        }
        symbols.sort_by_key(|(address, _)| *address);
        Self { lines, symbols }
    }

    /// `name`, or `name+0x12`.
    pub fn symbol(&self, address: Address) -> Option<String> {
        let SymbolOffset { name, offset, .. } = self.look_up(address)?;
        Some(if offset == 0 { name.to_owned() } else { format!("{name}+{offset:#x}") })
    }

    /// The frame that goes on at `address`, and runs the instruction at `inside`.
    pub fn frame(&self, address: Address, inside: Address) -> StackFrame {
        let (function, module) =
            self.look_up(inside).map_or(("", KERNEL_MODULE), |found| (found.name, found.module));
        StackFrame { address, function: function.to_owned(), module: module.to_owned() }
    }

    fn look_up(&self, address: Address) -> Option<SymbolOffset<'_>> {
        let after = self.symbols.partition_point(|(start, _)| *start <= address);
        let (start, text) = self.symbols[..after].last()?;
        let mut words = self.lines.get(text.clone())?.split_ascii_whitespace();
        let name = words.next()?;
        let offset = address.0 - start.0;
        // These two symbols mark where code ends.
        let is_code = offset < LONGEST_FUNCTION && !["_etext", "_einittext"].contains(&name);
        is_code.then(|| SymbolOffset { name, offset, module: words.next().unwrap_or(KERNEL_MODULE) })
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
