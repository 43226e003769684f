//! Decode failures, without `--ignore-decode-failures` and with it.

use crate::encoder::{Encoder, FUP, TIP, TIP_PGD, TIP_PGE};
use crate::support::Scratch;
use crate::{DECODERS, convert};

const FLAG: &str = "--ignore-decode-failures";
const NOP_NOP_JMP_RAX: &[u8] = b"\x90\x90\xff\xe0";

/// `begin` writes what happens from 0x1000 on. After the next PSB, two instructions run there.
fn packets(begin: impl Fn(&mut Encoder)) -> Vec<u8> {
    let mut encoder = Encoder::new(0);
    encoder.synchronize(None);
    encoder.packet(TIP_PGE, Some(0x1000));
    begin(&mut encoder);
    encoder.synchronize(Some(0x1000));
    encoder.packet(FUP, Some(0x1002));
    encoder.packet(TIP_PGD, None);
    encoder.bytes
}

/// Checks the refusal, and then the trace that the flag gives.
#[track_caller]
fn fails(packets: &[u8], code: &[u8], message: &[&str], addresses: &[u64], gaps: u64) -> Scratch {
    let (scratch, code) = (Scratch::new(), [(0x1000, code.to_vec())]);
    for decoder in DECODERS {
        std::fs::remove_file(scratch.path("trace")).ok();
        let refused = convert(&scratch, packets, &code, &["--decoder", decoder]).exits_with(1);
        message.iter().fold(refused.says(FLAG).says("thread 0"), |refused, text| refused.says(text));
        assert_eq!(std::fs::read_dir(scratch.path("")).unwrap().count(), 2, "something was written");
        convert(&scratch, packets, &code, &["--decoder", decoder, FLAG]).success().says("warning");
        assert_eq!(scratch.addresses(&["trace"]), addresses, "{decoder}");
        assert_eq!(scratch.json(&["check", "trace"])["gaps"], gaps);
    }
    scratch
}

#[test]
fn missing_code_becomes_a_gap() {
    let packets = packets(|encoder| {
        encoder.packet(TIP, Some(0x7000));
        encoder.outcome(true);
    });
    fails(
        &packets,
        NOP_NOP_JMP_RAX,
        &["missing code", "0x7000"],
        &[0x1000, 0x1001, 0x1002, 0x1000, 0x1001],
        1,
    );
}

#[test]
fn decoding_resumes_where_tracing_does_and_not_only_at_a_psb() {
    let packets = packets(|encoder| {
        encoder.packet(TIP, Some(0x7000));
        encoder.packet(TIP_PGD, None);
        encoder.packet(TIP_PGE, Some(0x1002));
        encoder.packet(TIP, Some(0x1000));
    });
    fails(&packets, NOP_NOP_JMP_RAX, &[], &[0x1000, 0x1001, 0x1002, 0x1002, 0x1000, 0x1001], 1);
}

#[test]
fn a_contradiction_becomes_a_gap() {
    let packets = packets(|encoder| encoder.packet(TIP, Some(0x1000)));
    let nop_nop_jne = b"\x90\x90\x75\xfc";
    fails(&packets, nop_nop_jne, &["contradict", "0x1000", "90 90 75 fc", "1000.img"], &[0x1000, 0x1001], 1);
}

#[test]
fn a_circle_of_direct_branches_that_packets_lead_past_is_a_contradiction() {
    let scratch = Scratch::new();
    let packets = packets(|encoder| encoder.outcome(true));
    let jump_to_itself = b"\x90\x90\xeb\xfe".to_vec();
    let call_of_itself = b"\x90\x90\xe8\xfb\xff\xff\xff".to_vec();
    let calls_of_each_other = b"\xe8\x01\0\0\0\x90\xe8\xf5\xff\xff\xff".to_vec();
    let ring_of_32_jumps = [b"\xeb\x01\x90".repeat(31).as_slice(), b"\xeb\xa1"].concat();
    for circle in [jump_to_itself, call_of_itself, calls_of_each_other, ring_of_32_jumps] {
        let code = [(0x1000, circle)];
        for decoder in DECODERS {
            convert(&scratch, &packets, &code, &["--decoder", decoder]).exits_with(1).says("contradict");
        }
    }
}

#[test]
fn an_unnamed_instruction_stays_as_unknown() {
    let packets = packets(|encoder| encoder.packet(TIP, Some(0x1000)));
    let code = [b"\x90\x90\x0f\x38\xff\xc0".as_slice(), b"\xff\xe0"].concat();
    let addresses = [0x1000, 0x1001, 0x1002, 0x1006, 0x1000, 0x1001];
    let scratch =
        fails(&packets, &code, &["unknown instruction", "0x1002", "0f 38 ff c0", "1000.img"], &addresses, 0);
    let mix = scratch.json(&["opcode-mix", "trace"]);
    assert!(
        mix["rows"].as_array().unwrap().iter().any(|row| row["opcode"] == "<unknown>" && row["count"] == 1)
    );
}

#[test]
fn an_overflow_is_a_gap_and_no_failure() {
    let scratch = Scratch::new();
    let packets = packets(|encoder| {
        encoder.packet(TIP, Some(0x1000));
        encoder.overflow();
    });
    for decoder in DECODERS {
        let code = [(0x1000, NOP_NOP_JMP_RAX.to_vec())];
        convert(&scratch, &packets, &code, &["--decoder", decoder])
            .success()
            .says("warning: 1 gap: overflow");
        assert_eq!(scratch.addresses(&["trace"]), [0x1000, 0x1001, 0x1002, 0x1000, 0x1001]);
    }
}

#[test]
fn an_instruction_with_the_rex2_prefix_has_its_true_length() {
    let (scratch, packets) = (Scratch::new(), packets(|encoder| encoder.packet(TIP, Some(0x1000))));
    let (imul_r16_rax, jmpabs) = (b"\xd5\xc8\xaf\xc0", b"\xd5\0\xa1\0\x10\0\0\0\0\0\0");
    let code = [(0x1000, [b"\x90\x90".as_slice(), imul_r16_rax, jmpabs].concat())];
    convert(&scratch, &packets, &code, &[FLAG]).success().says("0 gaps");
    assert_eq!(scratch.addresses(&["trace"]), [0x1000, 0x1001, 0x1002, 0x1006, 0x1000, 0x1001]);
}

#[test]
fn the_mode_in_a_psb_holds_even_if_it_follows_the_address() {
    let scratch = Scratch::new();
    let (fup_0x1000, mode_32_bit, interrupt_at_0x1002) = (b"\x3d\0\x10", b"\x99\x02", b"\x3d\x02\x10\x01");
    let packets =
        [&b"\x02\x82".repeat(8)[..], fup_0x1000, mode_32_bit, b"\x02\x23", interrupt_at_0x1002].concat();
    for decoder in DECODERS {
        let inc_eax_twice = [(0x1000, b"\x40\x40\xc3".to_vec())];
        convert(&scratch, &packets, &inc_eax_twice, &["--decoder", decoder]).success();
        assert_eq!(scratch.addresses(&["trace"]), [0x1000, 0x1001]);
    }
}

#[test]
fn no_decoder_runs_on_past_a_return_from_an_event() {
    let (scratch, packets) = (Scratch::new(), packets(|encoder| encoder.packet(TIP, Some(0x1000))));
    let nop_nop_eretu_jmp_rax = [(0x1000, b"\x90\x90\xf3\x0f\x01\xca\xff\xe0".to_vec())];
    for decoder in DECODERS {
        convert(&scratch, &packets, &nop_nop_eretu_jmp_rax, &[FLAG, "--decoder", decoder]).success();
        assert!(!scratch.addresses(&["trace"]).contains(&0x1006), "{decoder}");
    }
}
