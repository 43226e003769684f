//! Ways to classify an encoding.

use iced_x86::{
    CpuidFeature, Decoder, DecoderOptions, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind,
    Register,
};
use ptrec_trace::{Encoding, Flow};

pub(crate) const UNKNOWN: &str = "<unknown>";

pub(crate) fn decode(encoding: &Encoding) -> Option<Instruction> {
    let instruction = Decoder::new(encoding.mode.bits(), encoding.bytes(), DecoderOptions::NONE).decode();
    (!instruction.is_invalid() && !encoding.unknown).then_some(instruction)
}

/// The lower-case Intel mnemonic without prefixes, or `<unknown>`.
pub fn opcode(encoding: &Encoding) -> String {
    decode(encoding).map_or_else(|| UNKNOWN.to_owned(), |instruction| mnemonic(&instruction))
}

pub(super) fn mnemonic(instruction: &Instruction) -> String {
    match instruction.mnemonic() {
        Mnemonic::Reservednop => "nop".to_owned(),
        other => format!("{other:?}").to_lowercase(),
    }
}

/// The mnemonic with the kinds of its operands, such as `mov r64, m64`.
pub(crate) fn form(encoding: &Encoding) -> String {
    let Some(instruction) = decode(encoding) else { return UNKNOWN.to_owned() };
    let operand = |index| match instruction.op_kind(index) {
        OpKind::Register => register_class(instruction.op_register(index)),
        OpKind::NearBranch16 | OpKind::NearBranch32 | OpKind::NearBranch64 => "rel".to_owned(),
        _ if instruction.try_immediate(index).is_ok() => "imm".to_owned(),
        _ => match instruction.memory_size().size() {
            0 => "m".to_owned(),
            bytes => format!("m{}", 8 * bytes),
        },
    };
    let operands: Vec<String> = (0..instruction.op_count()).map(operand).collect();
    let lock = if instruction.has_lock_prefix() { "lock " } else { "" };
    let repeats = instruction.is_string_instruction()
        && (instruction.has_rep_prefix() || instruction.has_repne_prefix());
    let rep = if repeats { "rep " } else { "" };
    format!("{lock}{rep}{} {}", mnemonic(&instruction), operands.join(", ")).trim_end().to_owned()
}

fn register_class(register: Register) -> String {
    if register.is_gpr() {
        return format!("r{}", 8 * register.size());
    }
    format!("{register:?}").trim_end_matches(char::is_numeric).to_lowercase()
}

/// The broad kind of work that an instruction does.
pub(crate) fn category(encoding: &Encoding) -> String {
    let of_flow = match encoding.flow {
        Flow::Next => None,
        Flow::Conditional => Some("conditional branch"),
        Flow::Jump | Flow::IndirectJump => Some("jump"),
        Flow::Call | Flow::IndirectCall => Some("call"),
        Flow::Return => Some("return"),
        Flow::Syscall | Flow::FarCall | Flow::FarReturn | Flow::FarJump => Some("system"),
    };
    of_flow.or_else(|| decode(encoding).as_ref().map(category_of_work)).unwrap_or(UNKNOWN).to_owned()
}

fn category_of_work(instruction: &Instruction) -> &'static str {
    // Each category with the beginnings of its mnemonics. The first that fits counts.
    const BY_PREFIX: [(&str, &str); 9] = [
        ("nop", "nop endbr pause"),
        ("stack", "popf push leave enter"),
        ("compare", "cmp test bt"),
        ("conditional move", "cmov set"),
        ("arithmetic", "add adc adox sub sbb inc dec neg mul imul div idiv lea xadd cbw cwd cdq cqo"),
        ("logic", "and or xor not"),
        ("shift", "sh sa ro rc"),
        ("bit manipulation", "bs bl bz bextr popcnt lzcnt tzcnt pdep pext crc32"),
        ("cache and ordering", "prefetch clflush clwb cldemote lfence sfence mfence"),
    ];
    let name = mnemonic(instruction);
    let mut factory = InstructionInfoFactory::new();
    let info = factory.info(instruction);
    let uses = |is_it: fn(Register) -> bool| info.used_registers().iter().any(|used| is_it(used.register()));
    let writes_memory = info.used_memory().iter().any(|memory| memory.access() != OpAccess::Read);
    let exchanges_memory = name == "xchg" && writes_memory;
    match &*name {
        _ if instruction.has_lock_prefix() || exchanges_memory => "atomic",
        _ if instruction.is_privileged() || instruction.is_save_restore_instruction() => "system",
        _ if instruction.is_string_instruction() => "string",
        _ if uses(|it| it.is_vector_register() || it.is_k() || it.is_mm() || it.is_tmm()) => "sse and avx",
        _ if instruction.cpuid_features().contains(&CpuidFeature::FPU) || uses(Register::is_st) => "x87",
        "pop" => "stack",
        "btc" | "btr" | "bts" => "bit manipulation",
        _ if name.starts_with("mov") && writes_memory => "store",
        _ if name.starts_with("mov") && !info.used_memory().is_empty() => "load",
        _ if name.starts_with("mov") || name == "xchg" => "move",
        _ => {
            let fits = |prefixes: &str| prefixes.split(' ').any(|prefix| name.starts_with(prefix));
            BY_PREFIX.iter().find(|(_, prefixes)| fits(prefixes)).map_or("other", |(category, _)| category)
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use ptrec_trace::Mode;

    use super::*;

    pub fn encoding(text: &str) -> Encoding {
        Encoding::new(&hex::decode(text).unwrap(), Mode::Bits64, Flow::Next, 0, false).unwrap()
    }

    #[test]
    fn forms_and_categories() {
        for (bytes, expected) in [
            ("488b07", ["mov", "mov r64, m64", "load"]),
            ("8807", ["mov", "mov m8, r8", "store"]),
            ("f3a4", ["movsb", "rep movsb m8, m8", "string"]),
            ("f0830701", ["add", "lock add m32, imm", "atomic"]),
            ("c5fdfec1", ["vpaddd", "vpaddd ymm, ymm, ymm", "sse and avx"]),
            ("f30fb8c0", ["popcnt", "popcnt r32, r32", "bit manipulation"]),
            ("d51001c0", [UNKNOWN; 3]),
        ] {
            assert_eq!([opcode, form, category].map(|classify| classify(&encoding(bytes))), expected);
        }
    }
}
