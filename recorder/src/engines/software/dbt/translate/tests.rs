//! A few instructions beside the fragment that they become, and the packets that its exits make.
//!
//! In a listing, the right-hand column is the recovery point: the progress, and what is in its slot. It is shown where
//! it changes. An exit's jump has the program's target after it until it is linked, and a `?` if it will lead to
//! that target's checked entrance.

use std::cell::RefCell;
use std::fmt::Write;
use std::sync::atomic::AtomicU32;

use iced_x86::{Decoder, DecoderOptions, Formatter, Instruction, IntelFormatter, MemorySizeOptions};
use ptrec_raw::packet::{Packet, PacketReader, PacketWriter};
use ptrec_raw::{Address, Generation};
use rustc_hash::FxHashSet;

use super::*;
use crate::engines::software::dbt::pack::{
    BATCH, ExitTable, FragmentId, NewFragment, TemplateStart, Templates, expand_templates,
};
use crate::engines::software::dbt::runtime::{CacheAddress, ExitId, Gpr, RecoveryPoint, Routine, Slot};
use crate::engines::software::shared::code::{Stability, UnpatchedPage};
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
    saved: RefCell<SavedLists>,
}

impl FetchCode for &Program {
    fn unpatched_page(&mut self, _address: Address) -> Option<UnpatchedPage> {
        None
    }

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
            saved: RefCell::default(),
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
        self.emit_with(list, Entrances::default())
    }

    /// Whatever is emitted must come out the same from what is saved of it.
    fn emit_with(&self, list: &InstructionList, entrances: Entrances) -> Emitted {
        let (fragment, first_exit) = {
            let fragments = self.exits.fragments();
            (FragmentId(fragments.count() as u32), fragments.next_exit())
        };
        let placement = Placement { fragment, first_exit, ..placement(entrances) };
        let mut emitted = Emitted::with_points();
        emitted.emit_fragment(list, placement).unwrap();
        let new = NewFragment {
            instructions: list.instructions.iter().map(|listed| listed.retired),
            end: list.end_address(),
            generation: list.generation,
            exits: &emitted.exits,
            addresses: list.plan.as_ref().map(|plan| plan.addresses.clone()),
        };
        self.exits.add(new).unwrap();

        let mut saved = self.saved.borrow_mut();
        saved.add(list);
        let mut again = Emitted::default();
        again.emit_fragment(&saved.restore(fragment, &self.exits.fragments()).unwrap(), placement).unwrap();
        assert_eq!(again.code.bytes(), emitted.code.bytes());
        emitted
    }

    /// The packets for a log, and what its last entry leaves pending.
    fn packets(&self, log: &[u32]) -> String {
        let entries: Vec<_> = log.iter().copied().map(AtomicU32::new).collect();
        let mut writer = PacketWriter::default();
        let mut returns = ReturnStack::default();
        let mut room = [TemplateStart::NONE; BATCH];
        let templates = Templates::find(&self.exits, &entries, &mut room);
        let (count, pending) = expand_templates(&templates, Generation(0), &mut writer, &mut returns);

        let bytes = writer.take();
        let mut reader = PacketReader::new(bytes, 0);
        let mut last_ip = 0;
        let mut parts = Vec::new();
        while reader.offset < bytes.len() {
            let part = match reader.read().unwrap() {
                Packet::Tnt { bits, count } => {
                    let before = parts.pop_if(|last: &mut String| last.starts_with("TNT"));
                    format!("{}{bits:0width$b}", before.unwrap_or("TNT ".into()), width = count as usize)
                }
                Packet::Tip(ip) => format!("TIP {:#x}", ip.expand(&mut last_ip).unwrap().0),
                other => panic!("no template has {other:?}"),
            };
            parts.push(part);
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

fn placement(entrances: Entrances) -> Placement {
    Placement {
        address: FRAGMENT,
        routines: ROUTINES,
        indirect_table: CacheAddress(CACHE),
        entrances,
        fragment: FragmentId(0),
        first_exit: ExitId::FIRST,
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

/// The fragment from its body on.
fn listing(emitted: &Emitted) -> String {
    listing_from(emitted, emitted.body)
}

fn listing_from(emitted: &Emitted, first: FragmentOffset) -> String {
    let code = &emitted.code.bytes()[first.0 as usize..];
    let mut text = String::from("\n");
    let mut shown = None;
    for instruction in Decoder::with_ip(64, code, FRAGMENT.0 + u64::from(first.0), DecoderOptions::NONE) {
        let offset = (instruction.ip() - FRAGMENT.0) as u32;
        let point = emitted.recovery_point_at(FragmentOffset(offset)).unwrap();
        let point = if shown.replace(point) == Some(point) { String::new() } else { point_text(point) };
        let mut meaning = with_names(text_of(&instruction));
        if let Some(link) = emitted.links.iter().find(|link| link.jump.0 == offset + 1) {
            write!(meaning, " ({:#x}{})", link.target.0, if link.is_checked { "?" } else { "" }).unwrap();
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

    // The first fragment's exits are 2 and 3, and those of the loop's own fragment are 4 and 5.
    program.translate(0x401005);
    assert_eq!(program.packets(&[2]), "TNT 1");
    assert_eq!(program.packets(&[3]), "TNT 0");
    assert_eq!(program.packets(&[2, 4, 5]), "TNT 110");
    // A syscall's mark ends the packer's loop.
    assert_eq!(program.packets(&[2, 4, 5, 1]), "TNT 110, stopped after 3");
}

#[test]
fn the_indirect_entrance_compares_r10_with_the_start() {
    let program = Program::new(&[("eb 00", "jmp 0x401002")]);
    let list = program.builder().straight(Address(START), |_| false).unwrap();
    let emitted = program.emit_with(&list, Entrances::INDIRECT);
    assert_eq!(emitted.code.bytes()[..8], Routine::IndirectMiss.address(ROUTINES).0.to_le_bytes());
    assert_listing(
        &listing_from(&emitted, INDIRECT_ENTRANCE),
        "
008  lea rcx, [r10-0x401000]           AtR10 rcx r10 r11
010  jrcxz +018
012  jmp [+000]
018  mov rcx, gs:[rcx]                 Retired(0) rcx r10 r11
021  mov r10, gs:[r10]                 Retired(0) r10 r11
02a  mov [r11], 2                      Leaving(2) r11
031  lea r11, [r11+4]
035  xchg ax, ax                       AtLastExitTarget r11
037  jmp DirectMiss (0x401002)
",
    );
    assert_eq!(program.packets(&[2]), "");
}

#[test]
fn the_checked_entrance_tests_the_limit_of_the_log() {
    let mut emitted = Emitted::with_points();
    emitted.emit_entrances(Address(START), FRAGMENT.plus(0x800), placement(Entrances::CHECKED));
    assert_eq!(emitted.checked_entrance, FragmentOffset(0x15));
    assert_listing(
        &listing_from(&emitted, FragmentOffset(0)),
        "
000  mov gs:[r10], r10                 Retired(0) rcx r11
009  mov r10, 0x401000                 Retired(0) rcx r10 r11
010  jmp NextChunk
015  mov gs:[rcx], rcx                 Retired(0) r11
01e  mov rcx, gs:[minus_limit]         Retired(0) rcx r11
027  lea ecx, [rcx+r11]
02b  bswap ecx
02d  movzx ecx, cl
030  jrcxz +000
032  mov rcx, gs:[rcx]
03b  jmp +800                          Retired(0) r11
",
    );
}

#[test]
fn both_entrances_end_in_the_same_instructions() {
    let mut emitted = Emitted::with_points();
    let both = Entrances::CHECKED.union(Entrances::INDIRECT);
    emitted.emit_entrances(Address(START), FRAGMENT.plus(0x800), placement(both));
    assert_eq!(emitted.checked_entrance, FragmentOffset(0x24));
    assert_listing(
        &listing_from(&emitted, INDIRECT_ENTRANCE),
        "
008  lea rcx, [r10-0x401000]           AtR10 rcx r10 r11
010  jrcxz +04a
012  jmp [+000]
018  mov r10, 0x401000                 Retired(0) rcx r10 r11
01f  jmp NextChunk
024  mov gs:[rcx], rcx                 Retired(0) r11
02d  mov gs:[r10], r10                 Retired(0) rcx r11
036  mov rcx, gs:[minus_limit]         Retired(0) rcx r10 r11
03f  lea ecx, [rcx+r11]
043  bswap ecx
045  movzx ecx, cl
048  jrcxz +018
04a  mov rcx, gs:[rcx]
053  mov r10, gs:[r10]                 Retired(0) r10 r11
05c  jmp +800                          Retired(0) r11
",
    );
}

#[test]
fn an_indirect_branch_loads_its_operand_into_r10() {
    for (branch, load) in [
        (("ff e0", "jmp rax"), "mov r10, rax"),
        (("41 ff d4", "call r12"), "mov r10, r12"),
        (("43 ff 64 c8 10", "jmp [r8+r9*8+0x10]"), "mov r10, [r8+r9*8+0x10]"),
        (("ff 15 fa 0f 00 00", "call [0x402000]"), "mov r10, [0x402000]"),
        (("3e ff e0", "notrack jmp rax"), "mov r10, rax"),
        (("41 ff 22", "jmp [r10]"), "mov r10, [r10]"),
    ] {
        let listing = Program::new(&[branch]).translate(START);
        assert!(listing.contains(&format!("  {load}  ")), "{listing}");
    }
}

#[test]
fn a_call_pushes_the_programs_address_and_a_return_is_looked_up() {
    let program = Program::new(&[("e8 02000000", "call 0x401007"), ("ff e0", "jmp rax"), ("c3", "ret")]);
    assert_listing(
        &program.translate(0x401000),
        "
000  push 0x401005                     Retired(0) r11
005  mov [r11], 2                      Leaving(2) r11
00c  lea r11, [r11+4]
010  jmp DirectMiss (0x401007)         AtLastExitTarget r11
",
    );
    assert_listing(
        &program.translate(0x401007),
        "
000  mov gs:[rcx], rcx                 Retired(0) r11
009  mov gs:[r10], r10                 Retired(0) rcx r11
012  pop r10                           Retired(0) rcx r10 r11
014  mov [r11], 3                      Leaving(3) rcx r10 r11
01b  lea r11, [r11+4]
01f  mov rcx, gs:[minus_limit]         AtR10 rcx r10 r11
028  lea ecx, [rcx+r11]
02c  bswap ecx
02e  movzx ecx, cl
031  jrcxz +048
033  mov rcx, table/8
03d  mov cx, r10w
041  jmp [rcx*8]
048  jmp NextChunk
",
    );
    program.translate(0x401005);

    let (call, ret, jump) = (2, 3, 4);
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
000  mov gs:[log_position], r11        Retired(0) r11
009  mov r11, gs:[r11]
012  inc r11                           Retired(0) log_position
015  mov eax, [0x402000]               Retired(1) log_position
01c  mov gs:[rsi], rsi                 Retired(2) log_position
025  mov rsi, gs:[program_gs]          Retired(2) rsi log_position
02e  lea rsi, [rbx+rsi]
033  mov rax, [rsi+0x10]
037  mov rsi, gs:[rsi]                 Retired(3) rsi log_position
040  mov gs:[r11], r11                 Leaving(2) log_position
049  mov r11, gs:[log_position]
052  mov [r11], 2                      Leaving(2) r11
059  lea r11, [r11+4]
05d  xchg ax, ax                       AtLastExitTarget r11
05f  jmp DirectMiss (0x40100e)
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
000  mov gs:[rcx], rcx                 Retired(0) r11
009  mov gs:[rax], rax                 Retired(0) rcx r11
012  mov eax, [0x401000]               Retired(0) rax rcx r11
01b  lea rcx, [rax-0x388c031]
023  jrcxz +02a
025  jmp +094
02a  mov rcx, gs:[rcx]
033  mov rax, gs:[rax]                 Retired(0) rax r11
03c  xor eax, eax                      Retired(0) r11
03e  mov [rbx], al                     Retired(1) r11
040  mov gs:[rcx], rcx                 Retired(2) r11
049  mov gs:[rax], rax                 Retired(2) rcx r11
052  mov eax, 0                        Retired(2) rax rcx r11
057  mov al, [0x401004]
060  lea rcx, [rax-0x90]
068  jrcxz +06f
06a  jmp +0b6
06f  mov rcx, gs:[rcx]
078  mov rax, gs:[rax]                 Retired(2) rax r11
081  nop                               Retired(2) r11
082  mov [r11], 4                      Leaving(4) r11
089  lea r11, [r11+4]
08d  xchg ax, ax                       AtLastExitTarget r11
08f  jmp DirectMiss (0x401005)
094  mov rax, gs:[rax]                 Leaving(2) rax rcx r11
09d  mov rcx, gs:[rcx]                 Leaving(2) rcx r11
0a6  mov [r11], 2                      Leaving(2) r11
0ad  lea r11, [r11+4]
0b1  jmp DirectMiss                    AtLastExitTarget r11
0b6  mov rax, gs:[rax]                 Leaving(3) rax rcx r11
0bf  mov rcx, gs:[rcx]                 Leaving(3) rcx r11
0c8  mov [r11], 3                      Leaving(3) r11
0cf  lea r11, [r11+4]
0d3  jmp DirectMiss                    AtLastExitTarget r11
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
000  mov gs:[rcx], rcx                 Retired(0) r11
009  mov gs:[r10], r10                 Retired(0) rcx r11
012  mov r10, rax                      Retired(0) rcx r10 r11
015  push 0x401002
01a  lea rcx, [r10-0x401006]           Leaving(2) rcx r10 r11
022  jrcxz +029
024  jmp +076
029  mov rcx, gs:[rcx]                 Retired(1) rcx r10 r11
032  mov gs:[rcx], rcx                 Retired(1) r10 r11
03b  pop r10                           Retired(1) rcx r10 r11
03d  lea rcx, [r10-0x401002]           Leaving(3) rcx r10 r11
045  jrcxz +04c
047  jmp +0af
04c  mov rcx, gs:[rcx]                 Retired(2) rcx r10 r11
055  dec ecx                           Retired(2) r10 r11
057  je +0e8                           Retired(3) r10 r11
05d  mov r10, gs:[r10]                 Leaving(5) r10 r11
066  mov [r11], 5                      Leaving(5) r11
06d  lea r11, [r11+4]
071  jmp DirectMiss (0x401000?)        AtLastExitTarget r11
076  mov [r11], 2                      Leaving(2) rcx r10 r11
07d  lea r11, [r11+4]
081  mov rcx, gs:[minus_limit]         AtR10 rcx r10 r11
08a  lea ecx, [rcx+r11]
08e  bswap ecx
090  movzx ecx, cl
093  jrcxz +0aa
095  mov rcx, table/8
09f  mov cx, r10w
0a3  jmp [rcx*8]
0aa  jmp NextChunk
0af  mov [r11], 3                      Leaving(3) rcx r10 r11
0b6  lea r11, [r11+4]
0ba  mov rcx, gs:[minus_limit]         AtR10 rcx r10 r11
0c3  lea ecx, [rcx+r11]
0c7  bswap ecx
0c9  movzx ecx, cl
0cc  jrcxz +0e3
0ce  mov rcx, table/8
0d8  mov cx, r10w
0dc  jmp [rcx*8]
0e3  jmp NextChunk
0e8  mov r10, gs:[r10]                 Leaving(4) r10 r11
0f1  mov [r11], 4                      Leaving(4) r11
0f8  lea r11, [r11+4]
0fc  nop [rax]                         AtLastExitTarget r11
0ff  jmp DirectMiss (0x401006)
",
    );

    let (other_callee, other_return, loop_ends, whole_path) = (2, 3, 4, 5);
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
