//! A few instructions beside the fragment that they become, and the packets that its exits make.
//!
//! In a listing, the right-hand column is the recovery point: the progress, and what is in its slot. It is shown where
//! it changes. An exit's jump has the program's target after it until it is linked, and a `?` if it will lead to
//! that target's checked entrance.

mod program;

use ptrec_raw::Address;

use self::program::{FRAGMENT, Program, ROUTINES, START, assert_listing, listing, listing_from, placement};
use super::*;
use crate::engines::software::dbt::runtime::Routine;
use crate::engines::software::shared::code::Stability;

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
