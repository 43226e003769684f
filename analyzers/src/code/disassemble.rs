//! Instructions as text.

use capstone::Capstone;
use capstone::arch::x86::{ArchMode, ArchSyntax};
use capstone::arch::{BuildsCapstone, BuildsCapstoneSyntax};
use clap::ValueEnum;
use iced_x86::{
    Decoder, DecoderOptions, Formatter, GasFormatter, Instruction, IntelFormatter, MemorySizeOptions,
};
use ptrec_trace::{Address, Mode};

use super::decode::{UNKNOWN, mnemonic};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub(crate) enum Syntax {
    #[default]
    Intel,
    Att,
}

/// Capstone writes the text. It lacks the newest instructions and misreads a few, so iced checks it and fills in.
pub(crate) struct Disassembler {
    intel: Option<Capstone>,
    att: Option<Capstone>,
    fallback: Box<dyn Formatter>,
}

impl Disassembler {
    pub fn new(syntax: Syntax) -> Self {
        let capstone = |syntax| Capstone::new().x86().mode(ArchMode::Mode64).syntax(syntax).build().ok();
        let mut fallback: Box<dyn Formatter> = match syntax {
            Syntax::Intel => Box::new(IntelFormatter::new()),
            Syntax::Att => Box::new(GasFormatter::new()),
        };
        let options = fallback.options_mut();
        options.set_hex_prefix("0x");
        options.set_hex_suffix("");
        options.set_uppercase_hex(false);
        options.set_branch_leading_zeros(false);
        options.set_show_branch_size(false);
        options.set_rip_relative_addresses(true);
        options.set_space_after_operand_separator(true);
        options.set_space_between_memory_add_operators(true);
        options.set_memory_size_options(MemorySizeOptions::Always);
        let att = (syntax == Syntax::Att).then(|| capstone(ArchSyntax::Att)).flatten();
        Self { intel: capstone(ArchSyntax::Intel), att, fallback }
    }

    /// The text of the instruction that begins these bytes.
    pub fn text(&mut self, bytes: &[u8], mode: Mode, address: Address) -> String {
        let instruction = Decoder::with_ip(mode.bits(), bytes, address.0, DecoderOptions::NONE).decode();
        if instruction.is_invalid() {
            return format!("{UNKNOWN} {}", hex::encode(bytes));
        }
        let checked = (mode == Mode::Bits64).then(|| self.checked_text(bytes, &instruction)).flatten();
        checked.unwrap_or_else(|| {
            let mut text = String::new();
            self.fallback.format(&instruction, &mut text);
            text
        })
    }

    fn checked_text(&self, bytes: &[u8], expected: &Instruction) -> Option<String> {
        let read = |capstone: &Capstone| {
            let found = capstone.disasm_count(bytes, expected.ip(), 1).ok()?;
            let found = found.first().filter(|found| found.len() == expected.len())?;
            Some((found.mnemonic()?.to_owned(), found.op_str()?.to_owned()))
        };
        let intel = read(self.intel.as_ref()?)?;
        let name = intel.0.rsplit(' ').next()?;
        let agrees = name == mnemonic(expected) || name == "movabs";
        let (name, operands) = agrees.then(|| self.att.as_ref().map_or(Some(intel), read))??;
        Some(format!("{name} {operands}").trim_end().to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn instructions_that_capstone_lacks_or_misreads_have_their_true_text() {
        let text = |syntax, bytes| {
            Disassembler::new(syntax).text(&hex::decode(bytes).unwrap(), Mode::Bits64, Address(0))
        };
        assert_eq!(text(Syntax::Intel, "488b4708"), "mov rax, qword ptr [rdi + 8]");
        assert_eq!(text(Syntax::Att, "488b4708"), "movq 8(%rdi), %rax");
        assert_eq!(text(Syntax::Intel, "f30f01ca"), "eretu");
        assert_eq!(text(Syntax::Intel, "0f01e8"), "serialize");
        assert_eq!(text(Syntax::Intel, "d51001c0"), "<unknown> d51001c0");
    }
}
