//! Instructions as text.

#[cfg(feature = "capstone")]
mod checked;

use clap::ValueEnum;
use iced_x86::{Decoder, DecoderOptions, Formatter, GasFormatter, IntelFormatter, MemorySizeOptions};
use ptrec_trace::{Address, Mode};

use super::decode::UNKNOWN;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub(crate) enum Syntax {
    #[default]
    Intel,
    Att,
}

/// Capstone writes the text, if it is compiled in. It lacks the newest instructions and misreads a few, so iced checks
/// it and fills in.
pub(crate) struct Disassembler {
    #[cfg(feature = "capstone")]
    capstone: Option<checked::CheckedCapstone>,
    fallback: Box<dyn Formatter>,
}

impl Disassembler {
    pub fn new(syntax: Syntax) -> Self {
        let mut fallback: Box<dyn Formatter> = match syntax {
            Syntax::Intel => Box::new(IntelFormatter::new()),
            Syntax::Att => Box::new(GasFormatter::new()),
        };
        // These bring iced's spelling close to Capstone's.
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
        Self {
            #[cfg(feature = "capstone")]
            capstone: checked::CheckedCapstone::new(syntax),
            fallback,
        }
    }

    /// The text of the instruction that begins these bytes.
    pub fn text(&mut self, bytes: &[u8], mode: Mode, address: Address) -> String {
        let instruction = Decoder::with_ip(mode.bits(), bytes, address.0, DecoderOptions::NONE).decode();
        if instruction.is_invalid() {
            return format!("{UNKNOWN} {}", hex::encode(bytes));
        }
        #[cfg(feature = "capstone")]
        if mode == Mode::Bits64
            && let Some(text) = self.capstone.as_ref().and_then(|it| it.text(bytes, &instruction))
        {
            return text;
        }
        let mut text = String::new();
        self.fallback.format(&instruction, &mut text);
        text
    }
}

#[cfg(test)]
#[cfg(feature = "capstone")]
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
