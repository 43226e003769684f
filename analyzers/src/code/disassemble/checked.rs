//! Capstone's text for an instruction, where iced confirms it.

use capstone::Capstone;
use capstone::arch::x86::{ArchMode, ArchSyntax};
use capstone::arch::{BuildsCapstone, BuildsCapstoneSyntax};
use iced_x86::Instruction;

use super::Syntax;
use crate::code::decode::mnemonic;

/// Capstone for 64-bit code.
pub struct CheckedCapstone {
    /// The check needs Intel's mnemonics, whichever syntax is shown.
    intel: Capstone,
    att: Option<Capstone>,
}

impl CheckedCapstone {
    pub fn new(syntax: Syntax) -> Option<Self> {
        let build = |syntax| Capstone::new().x86().mode(ArchMode::Mode64).syntax(syntax).build().ok();
        let att = if syntax == Syntax::Att { build(ArchSyntax::Att) } else { None };
        Some(Self { intel: build(ArchSyntax::Intel)?, att })
    }

    /// `None` unless Capstone finds the length and the mnemonic that iced did.
    pub fn text(&self, bytes: &[u8], expected: &Instruction) -> Option<String> {
        let read = |capstone: &Capstone| {
            let found = capstone.disasm_count(bytes, expected.ip(), 1).ok()?;
            let found = found.first().filter(|found| found.len() == expected.len())?;
            Some((found.mnemonic()?.to_owned(), found.op_str()?.to_owned()))
        };
        let (mut name, mut operands) = read(&self.intel)?;
        // Capstone's mnemonic begins with any prefixes, and it calls a `mov` with 64 bits of data `movabs`.
        let without_prefixes = name.rsplit(' ').next()?;
        if without_prefixes != mnemonic(expected) && without_prefixes != "movabs" {
            return None;
        }
        if let Some(att) = &self.att {
            (name, operands) = read(att)?;
        }
        Some(format!("{name} {operands}").trim_end().to_owned())
    }
}
