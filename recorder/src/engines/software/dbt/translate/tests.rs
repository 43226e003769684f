//! A few instructions beside the fragment that they become, and the packets that its exits make.
//!
//! In a listing, the right-hand column is the recovery point: the progress, and what is in its slot. It is shown where
//! it changes. An exit's jump has the program's target after it, until it is linked.

use std::fmt::Write;
use std::sync::atomic::AtomicU32;

use iced_x86::{Decoder, DecoderOptions, Formatter, Instruction, IntelFormatter, MemorySizeOptions};
use ptrec_raw::packet::{Packet, PacketReader, PacketWriter};
use ptrec_raw::{Address, Generation};
use rustc_hash::FxHashSet;

use super::*;
use crate::engines::software::dbt::pack::{ExitTable, expand_templates};
use crate::engines::software::dbt::runtime::{CacheAddress, Gpr, RecoveryPoint, Routine, Slot};
use crate::engines::software::shared::code::Stability;
use crate::engines::software::shared::instruction::Decoded;
use crate::engines::software::shared::return_stack::ReturnStack;
use crate::engines::software::shared::stream::Pending;

const START: u64 = 0x40_1000;
/// As with a real static program, the code cache is out of a displacement's reach.
const CACHE: u64 = 0x7fff_0000_0000;
const ROUTINES: CacheAddress = CacheAddress(CACHE + 0x9_0000);
const FRAGMENT: CacheAddress = CacheAddress(CACHE + 0xa_0000);

/// A program that is a slice of bytes at [`START`], and the exits of what has been translated of it.
struct Program {
    bytes: Vec<u8>,
    stability: Stability,
    breakpoints: FxHashSet<Address>,
    logs_addresses: bool,
    exits: ExitTable,
}

impl FetchCode for &Program {
    fn fetch(&mut self, address: Address) -> Option<(Decoded, Stability)> {
        let rest = self.bytes.get(address.0.checked_sub(START)? as usize..)?;
        Some((Decoded::new(address, rest)?, self.stability))
    }

    fn forbidding_keys(&self, _address: Address) -> u32 {
        0
    }

    fn publish(&mut self, _address: Address, _bytes: &[u8]) -> Generation {
        Generation(0)
    }
}

impl Program {
    /// Each instruction is given as its bytes and its text, which must agree.
    fn new(instructions: &[(&str, &str)]) -> Self {
        let mut bytes = Vec::new();
        for (hex, text) in instructions {
            let address = Address(START + bytes.len() as u64);
            let code = hex::decode(hex.replace(' ', "")).unwrap();
            assert_eq!(text_of(&Decoded::new(address, &code).unwrap().instruction), *text);
            bytes.extend(code);
        }
        let exits = ExitTable::new().unwrap();
        Self {
            bytes,
            stability: Stability::Fixed,
            breakpoints: FxHashSet::default(),
            logs_addresses: false,
            exits,
        }
    }

    fn builder(&self) -> FragmentBuilder<'_, &Self> {
        FragmentBuilder {
            code: self,
            breakpoints: &self.breakpoints,
            emulates_cpuid: false,
            logs_addresses: self.logs_addresses,
        }
    }

    /// Translates the code at an address for the first time, and returns the listing.
    fn translate(&self, start: u64) -> String {
        listing(&self.emit(&self.builder().straight(Address(start), |_| false).unwrap()))
    }

    /// Translates a hot path through all but the last of these addresses, which is where it goes on.
    fn translate_along(&self, addresses: &[u64]) -> String {
        let retired = |pair: &[u64]| {
            let (decoded, _) = self.builder().code.fetch(Address(pair[0])).unwrap();
            decoded.retired(decoded.end().0 != pair[1])
        };
        let path: Vec<_> = addresses.windows(2).map(retired).collect();
        listing(&self.emit(&self.builder().along(&path, addresses.last().copied().map(Address)).unwrap()))
    }

    fn emit(&self, list: &InstructionList) -> Emitted {
        let placement =
            Placement { address: FRAGMENT, routines: ROUTINES, indirect_table: CacheAddress(CACHE) };
        emit(list, placement, &self.exits).unwrap()
    }

    /// The packets for a log, and what its last entry leaves pending.
    fn packets(&self, log: &[u32]) -> String {
        let entries: Vec<_> = log.iter().copied().map(AtomicU32::new).collect();
        let mut writer = PacketWriter::default();
        let mut returns = ReturnStack::default();
        let (count, pending) =
            expand_templates(self.exits.words(), &entries, Generation(0), &mut writer, &mut returns);

        let bytes = writer.take();
        let mut reader = PacketReader::new(bytes, 0);
        let mut last_ip = 0;
        let mut parts = Vec::new();
        while reader.offset < bytes.len() {
            parts.push(match reader.read().unwrap() {
                Packet::Tnt { bits, count } => format!("TNT {bits:0width$b}", width = count as usize),
                Packet::Tip(ip) => format!("TIP {:#x}", ip.expand(&mut last_ip).unwrap().0),
                other => panic!("no template has {other:?}"),
            });
        }
        if pending != Pending::Nothing {
            parts.push(format!("{pending:?} pending"));
        }
        if count < log.len() {
            parts.push(format!("stopped after {count}"));
        }
        parts.join(", ")
    }
}

fn text_of(instruction: &Instruction) -> String {
    let mut formatter = IntelFormatter::new();
    let options = formatter.options_mut();
    options.set_hex_prefix("0x");
    options.set_hex_suffix("");
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    options.set_show_branch_size(false);
    options.set_space_after_operand_separator(true);
    options.set_memory_size_options(MemorySizeOptions::Never);
    let mut text = String::new();
    formatter.format(instruction, &mut text);
    text
}

/// Puts names in place of the numbers of slots and routines, and offsets in place of addresses in the fragment.
fn with_names(mut text: String) -> String {
    let mut slots = vec![
        (Slot::LOG_POSITION, "log_position".to_owned()),
        (Slot::MINUS_LIMIT, "minus_limit".to_owned()),
        (Slot::PROGRAM_GS, "program_gs".to_owned()),
        (Slot::TARGET, "target".to_owned()),
    ];
    slots.extend(Gpr::ALL.map(|register| (Slot::of(register), name_of(register))));
    for (Slot(offset), name) in slots {
        let number = if offset < 10 { offset.to_string() } else { format!("{offset:#x}") };
        text = text.replace(&format!("gs:[{number}]"), &format!("gs:[{name}]"));
    }
    for routine in [Routine::DirectMiss, Routine::NextChunk, Routine::Syscall] {
        text = text.replace(&format!("{:#x}", routine.address(ROUTINES).0), &format!("{routine:?}"));
    }
    text.replace(&format!("{:#x}", FRAGMENT.0 >> 12), "+").replace(&format!("{:#x}", CACHE / 8), "table/8")
}

fn name_of(register: Gpr) -> String {
    format!("{register:?}").to_lowercase()
}

fn point_text(point: RecoveryPoint) -> String {
    let mut spilled: Vec<_> = point.spilled.registers().map(name_of).collect();
    if point.spilled.has_log_position() {
        spilled.push("log_position".to_owned());
    }
    let progress = format!("{:?}", point.progress).replace("(ExitId(", "(").replace("))", ")");
    format!("{progress} {}", spilled.join(" "))
}

/// The fragment from its direct entry on.
fn listing(emitted: &Emitted) -> String {
    listing_from(emitted, emitted.entry)
}

fn listing_from(emitted: &Emitted, first: FragmentOffset) -> String {
    let code = &emitted.bytes[first.0 as usize..];
    let mut text = String::from("\n");
    let mut shown = None;
    for instruction in Decoder::with_ip(64, code, FRAGMENT.0 + u64::from(first.0), DecoderOptions::NONE) {
        let offset = (instruction.ip() - FRAGMENT.0) as u32;
        let (_, point) = *emitted.points.iter().rfind(|(at, _)| at.0 <= offset).unwrap();
        let point = if shown.replace(point) == Some(point) { String::new() } else { point_text(point) };
        let mut meaning = with_names(text_of(&instruction));
        if let Some((target, _)) = emitted.links.iter().find(|(_, displacement)| displacement.0 == offset + 1)
        {
            write!(meaning, " ({:#x})", target.0).unwrap();
        }
        writeln!(text, "{}", format!("{offset:03x}  {meaning:<34}{point}").trim_end()).unwrap();
    }
    text
}

#[track_caller]
fn assert_listing(listing: &str, expected: &str) {
    assert!(listing == expected, "the fragment is:{listing}");
}

/// The page shows the listing of the first fragment, so this test keeps it true.
#[test]
fn the_example_in_the_manual() {
    let program = Program::new(&[
        ("b9 03000000", "mov ecx, 3"),
        ("ff c9", "dec ecx"),
        ("75 fc", "jne 0x401005"),
        ("b8 3c000000", "mov eax, 0x3c"),
        ("31 ff", "xor edi, edi"),
        ("0f 05", "syscall"),
    ]);
    let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/soft-engine.md");
    let listing = program.translate(0x401000);
    let is_shown = std::fs::read_to_string(page).unwrap().contains(&format!("```text{listing}```"));
    assert!(is_shown, "docs/soft-engine.md should show:{listing}");

    // The first fragment's exits are 5 and 9, and those of the loop's own fragment are 13 and 17.
    program.translate(0x401005);
    assert_eq!(program.packets(&[5]), "TNT 1");
    assert_eq!(program.packets(&[9]), "TNT 0");
    assert_eq!(program.packets(&[5, 13, 17]), "TNT 110");
    // A syscall's mark ends the packer's loop.
    assert_eq!(program.packets(&[5, 13, 17, 1]), "TNT 110, stopped after 3");
}

#[test]
fn the_indirect_entry_compares_r10_with_the_start() {
    let program = Program::new(&[("eb 00", "jmp 0x401002")]);
    let list = program.builder().straight(Address(START), |_| false).unwrap();
    let emitted = program.emit(&list);
    assert_eq!(emitted.bytes[..8], Routine::IndirectMiss.address(ROUTINES).0.to_le_bytes());
    assert_listing(
        &listing_from(&emitted, INDIRECT_ENTRY),
        "
008  mov rcx, 0xffffffffffbff000       AtR10 rcx r10 r11
00f  lea rcx, [r10+rcx]
014  jrcxz +01c
016  jmp [+000]
01c  mov rcx, gs:[rcx]                 Retired(0) rcx r10 r11
025  mov r10, gs:[r10]                 Retired(0) r10 r11
02e  mov [r11], 5                      Leaving(5) r11
035  lea r11, [r11+4]
039  jmp DirectMiss (0x401002)         AtLastExitTarget r11
",
    );
    assert_eq!(program.packets(&[5]), "");
}

#[test]
fn a_call_pushes_the_programs_address_and_a_return_is_looked_up() {
    let program = Program::new(&[("e8 02000000", "call 0x401007"), ("ff e0", "jmp rax"), ("c3", "ret")]);
    assert_listing(
        &program.translate(0x401000),
        "
02e  push 0x401005                     Retired(0) r11
033  mov [r11], 5                      Leaving(5) r11
03a  lea r11, [r11+4]
03e  nop                               AtLastExitTarget r11
03f  jmp DirectMiss (0x401007)
",
    );
    assert_listing(
        &program.translate(0x401007),
        "
02e  mov gs:[rcx], rcx                 Retired(0) r11
037  mov gs:[r10], r10                 Retired(0) rcx r11
040  pop r10                           Retired(0) rcx r10 r11
042  mov [r11], 0xa                    Leaving(10) rcx r10 r11
049  lea r11, [r11+4]
04d  mov rcx, gs:[minus_limit]         AtR10 rcx r10 r11
056  lea ecx, [rcx+r11]
05a  bswap ecx
05c  movzx ecx, cl
05f  jrcxz +076
061  mov rcx, table/8
06b  mov cx, r10w
06f  jmp [rcx*8]
076  jmp NextChunk
",
    );
    program.translate(0x401005);

    let (call, ret, jump) = (5, 10, 14);
    assert_eq!(program.packets(&[call, ret]), "Return pending");
    // The next entry shows where the return went. That is after the call, so one bit is enough.
    assert_eq!(program.packets(&[call, ret, jump]), "TNT 1, Tip pending");
    assert_eq!(program.packets(&[ret, jump, call]), "TIP 0x401005, TIP 0x401000");
}

#[test]
fn operands_that_name_r11_rip_or_gs_keep_their_meaning() {
    let program = Program::new(&[
        ("49 ff c3", "inc r11"),
        ("8b 05 f7 0f 00 00", "mov eax, [0x402000]"),
        ("65 48 8b 43 10", "mov rax, gs:[rbx+0x10]"),
    ]);
    assert_listing(
        &program.translate(0x401000),
        "
02e  mov gs:[log_position], r11        Retired(0) r11
037  mov r11, gs:[r11]
040  inc r11                           Retired(0) log_position
043  mov eax, [0x402000]               Retired(1) log_position
04a  mov gs:[rsi], rsi                 Retired(2) log_position
053  mov rsi, gs:[program_gs]          Retired(2) rsi log_position
05c  lea rsi, [rbx+rsi]
061  mov rax, [rsi+0x10]
065  mov rsi, gs:[rsi]                 Retired(3) rsi log_position
06e  mov gs:[r11], r11                 Leaving(5) log_position
077  mov r11, gs:[log_position]
080  mov [r11], 5                      Leaving(5) r11
087  lea r11, [r11+4]
08b  jmp DirectMiss (0x40100e)         AtLastExitTarget r11
",
    );
}

#[test]
fn writable_code_is_compared_with_memory_again_after_each_store() {
    let mut program = Program::new(&[("31 c0", "xor eax, eax"), ("88 03", "mov [rbx], al"), ("90", "nop")]);
    program.stability = Stability::Writable;
    assert_listing(
        &program.translate(0x401000),
        "
02e  mov gs:[rcx], rcx                 Retired(0) r11
037  mov gs:[rax], rax                 Retired(0) rcx r11
040  mov eax, [0x401000]               Retired(0) rax rcx r11
049  mov rcx, 0xfffffffffc773fcf
050  lea rcx, [rax+rcx]
055  jrcxz +05c
057  jmp +0c8
05c  mov rcx, gs:[rcx]
065  mov rax, gs:[rax]                 Retired(0) rax r11
06e  xor eax, eax                      Retired(0) r11
070  mov [rbx], al                     Retired(1) r11
072  mov gs:[rcx], rcx                 Retired(2) r11
07b  mov gs:[rax], rax                 Retired(2) rcx r11
084  mov eax, 0                        Retired(2) rax rcx r11
089  mov al, [0x401004]
092  mov rcx, 0xffffffffffffff70
099  lea rcx, [rax+rcx]
09e  jrcxz +0a5
0a0  jmp +0ea
0a5  mov rcx, gs:[rcx]
0ae  mov rax, gs:[rax]                 Retired(2) rax r11
0b7  nop                               Retired(2) r11
0b8  mov [r11], 0xd                    Leaving(13) r11
0bf  lea r11, [r11+4]
0c3  jmp DirectMiss (0x401005)         AtLastExitTarget r11
0c8  mov rax, gs:[rax]                 Leaving(5) rax rcx r11
0d1  mov rcx, gs:[rcx]                 Leaving(5) rcx r11
0da  mov [r11], 5                      Leaving(5) r11
0e1  lea r11, [r11+4]
0e5  jmp DirectMiss                    AtLastExitTarget r11
0ea  mov rax, gs:[rax]                 Leaving(9) rax rcx r11
0f3  mov rcx, gs:[rcx]                 Leaving(9) rcx r11
0fc  mov [r11], 9                      Leaving(9) r11
103  lea r11, [r11+4]
107  jmp DirectMiss                    AtLastExitTarget r11
",
    );
}

#[test]
fn a_hot_path_runs_through_branches_and_logs_once() {
    let program = Program::new(&[
        ("ff d0", "call rax"),
        ("ff c9", "dec ecx"),
        ("75 fa", "jne 0x401000"),
        ("c3", "ret"),
    ]);
    assert_listing(
        &program.translate_along(&[0x401000, 0x401006, 0x401002, 0x401004, 0x401000]),
        "
02e  mov gs:[rcx], rcx                 Retired(0) r11
037  mov gs:[r10], r10                 Retired(0) rcx r11
040  mov r10, rax                      Retired(0) rcx r10 r11
043  push 0x401002
048  mov rcx, 0xffffffffffbfeffa       Leaving(5) rcx r10 r11
04f  lea rcx, [r10+rcx]
054  jrcxz +05b
056  jmp +0e9
05b  mov rcx, gs:[rcx]                 Retired(1) rcx r10 r11
064  mov gs:[rcx], rcx                 Retired(1) r10 r11
06d  pop r10                           Retired(1) rcx r10 r11
06f  mov rcx, 0xffffffffffbfeffe       Leaving(10) rcx r10 r11
076  lea rcx, [r10+rcx]
07b  jrcxz +082
07d  jmp +122
082  mov rcx, gs:[rcx]                 Retired(2) rcx r10 r11
08b  dec ecx                           Retired(2) r10 r11
08d  je +15b                           Retired(3) r10 r11
093  mov r10, gs:[r10]                 Leaving(27) r10 r11
09c  mov [r11], 0x1b                   Leaving(27) r11
0a3  lea r11, [r11+4]
0a7  mov gs:[rcx], rcx                 AtLastExitTarget r11
0b0  mov rcx, gs:[minus_limit]         AtLastExitTarget rcx r11
0b9  lea ecx, [rcx+r11]
0bd  bswap ecx
0bf  movzx ecx, cl
0c2  jrcxz +0d4
0c4  mov rcx, gs:[rcx]
0cd  xchg ax, ax                       AtLastExitTarget r11
0cf  jmp DirectMiss (0x401000)
0d4  mov gs:[r10], r10                 AtLastExitTarget rcx r11
0dd  mov r10, 0x401000                 AtLastExitTarget rcx r10 r11
0e4  jmp NextChunk
0e9  mov [r11], 5                      Leaving(5) rcx r10 r11
0f0  lea r11, [r11+4]
0f4  mov rcx, gs:[minus_limit]         AtR10 rcx r10 r11
0fd  lea ecx, [rcx+r11]
101  bswap ecx
103  movzx ecx, cl
106  jrcxz +11d
108  mov rcx, table/8
112  mov cx, r10w
116  jmp [rcx*8]
11d  jmp NextChunk
122  mov [r11], 0xa                    Leaving(10) rcx r10 r11
129  lea r11, [r11+4]
12d  mov rcx, gs:[minus_limit]         AtR10 rcx r10 r11
136  lea ecx, [rcx+r11]
13a  bswap ecx
13c  movzx ecx, cl
13f  jrcxz +156
141  mov rcx, table/8
14b  mov cx, r10w
14f  jmp [rcx*8]
156  jmp NextChunk
15b  mov r10, gs:[r10]                 Leaving(19) r10 r11
164  mov [r11], 0x13                   Leaving(19) r11
16b  lea r11, [r11+4]
16f  jmp DirectMiss (0x401006)         AtLastExitTarget r11
",
    );

    let (other_callee, other_return, loop_ends, whole_path) = (5, 10, 19, 27);
    assert_eq!(program.packets(&[other_callee]), "Tip pending");
    assert_eq!(program.packets(&[other_return]), "TIP 0x401006, Return pending");
    assert_eq!(program.packets(&[loop_ends]), "TIP 0x401006, TNT 10");
    assert_eq!(program.packets(&[whole_path, whole_path]), "TIP 0x401006, TNT 11, TIP 0x401006, TNT 11");
}

#[test]
fn a_fragment_ends_before_what_must_be_stepped() {
    let length = |program: &Program| {
        program.builder().straight(Address(START), |_| false).map_or(0, |list| list.instructions.len())
    };
    for stepped in
        [("cc", "int3"), ("cd 80", "int 0x80"), ("48 cf", "iretq"), ("f3 48 0f ae c8", "rdgsbase rax")]
    {
        assert_eq!(length(&Program::new(&[stepped])), 0, "{stepped:?}");
        assert_eq!(length(&Program::new(&[("90", "nop"), stepped, ("90", "nop")])), 1, "{stepped:?}");
    }
    let mut program = Program::new(&[("90", "nop"); 3]);
    assert_eq!(length(&program), 3);
    program.breakpoints.insert(Address(START + 2));
    assert_eq!(length(&program), 2);
}

/// The page shows this listing too.
#[test]
fn only_registers_that_cannot_be_derived_are_logged() {
    let mut program = Program::new(&[
        ("53", "push rbx"),
        ("48 8b 5f 08", "mov rbx, [rdi+8]"),
        ("48 83 c7 10", "add rdi, 0x10"),
        ("8b 07", "mov eax, [rdi]"),
        ("01 43 04", "add [rbx+4], eax"),
        ("5b", "pop rbx"),
        ("eb 40", "jmp 0x401051"),
    ]);
    program.logs_addresses = true;
    let list = program.builder().straight(Address(START), |_| false).unwrap();
    let listing = listing(&program.emit(&list));
    let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/soft-engine.md");
    let is_shown = std::fs::read_to_string(page).unwrap().contains(&format!("```text{listing}```"));

    let [rsp, rdi, rbx] = [0x7000, 0x5000, 0x9000];
    let words = list.plan.unwrap().addresses.words(7, [rsp, rdi, rbx].into_iter(), Default::default());
    assert_eq!(words, [rsp - 8, rdi + 8, rdi + 16, rbx + 4, rbx + 4, rsp - 8]);
    assert!(is_shown, "docs/soft-engine.md should show:{listing}");
}

#[test]
fn a_fragment_ends_where_its_addresses_cannot_be_derived() {
    let planned = |instructions: &[(&str, &str)]| {
        let mut program = Program::new(instructions);
        program.logs_addresses = true;
        program.builder().straight(Address(START), |_| false).map_or(0, |list| list.instructions.len())
    };
    let (load, save) = (("8b 07", "mov eax, [rdi]"), ("0f c7 27", "xsavec [rdi]"));
    assert_eq!(planned(&[("b8 ee000000", "mov eax, 0xee"), save]), 2);
    assert_eq!(planned(&[load, save]), 1);
    assert_eq!(planned(&[("f3 48 0f ae d0", "wrfsbase rax"), load]), 0);
    // Each logs a mask and eight values of indexes, and has seventeen operations.
    assert_eq!(planned(&[("62 f2 7d 49 90 04 0b", "vpgatherdd zmm0, k1, [rbx+zmm1]"); 10]), 7);
}
