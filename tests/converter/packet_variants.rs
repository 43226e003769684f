//! Overflows, deferred TIPs, repeats and stays in guests, in the smallest streams that show each case.

use crate::support::Scratch;
use crate::{DECODERS, convert};

const TIP: u8 = 0x6d;
const FUP: u8 = 0x7d;
const TIP_PGE: u8 = 0x71;
const TIP_PGD: &[u8] = b"\x01";
const OVF: &[u8] = b"\x02\xf3";

fn ip(packet: u8, address: u64) -> Vec<u8> {
    [&[packet], &address.to_le_bytes()[..6]].concat()
}

fn long_tnt_all_taken(outcomes: u32) -> Vec<u8> {
    (((2u64 << outcomes) - 1) << 16 | 0xa302).to_le_bytes().to_vec()
}

/// A stream that begins at 0x1000.
fn stream(packets: &[&[u8]]) -> Vec<u8> {
    [&b"\x02\x82".repeat(8)[..], b"\x99\x01\x02\x23", &ip(TIP_PGE, 0x1000), &packets.concat()].concat()
}

#[test]
fn an_overflow_may_take_deferred_tips_and_leave_their_tnt() {
    let jne_to_next_then_jmp_rax = [(0x1000, b"\x75\x01\x90\xff\xe0".to_vec())];
    // The loop is hot by the time that its TIPs run out, so the decoder replays it from its table.
    let (outcomes, five_targets) = (long_tnt_all_taken(40), ip(TIP, 0x1000).repeat(5));
    let packets = stream(&[&outcomes, &five_targets, OVF, &ip(FUP, 0x1002), &ip(FUP, 0x1003), TIP_PGD]);
    let scratch = Scratch::new();
    for decoder in DECODERS {
        let converted = convert(&scratch, &packets, &jne_to_next_then_jmp_rax, &["--decoder", decoder]);
        converted.success().says("warning: 1 gap: overflow");
        assert_eq!(
            scratch.addresses(&["trace"]),
            [&[0x1000, 0x1003].repeat(5)[..], &[0x1000, 0x1002]].concat(),
            "{decoder}"
        );
    }
}

#[test]
fn so_may_the_end_of_the_packets() {
    let jne_to_next_then_jmp_rax = [(0x1000, b"\x75\x01\x90\xff\xe0".to_vec())];
    let packets = stream(&[&long_tnt_all_taken(40), &ip(TIP, 0x1000).repeat(5)]);
    let scratch = Scratch::new();
    for decoder in DECODERS {
        let converted = convert(&scratch, &packets, &jne_to_next_then_jmp_rax, &["--decoder", decoder]);
        converted.success().says(&format!("1 gap: {}", ptrec_trace::GapCause::CutShort));
        assert_eq!(
            scratch.addresses(&["trace"]),
            [&[0x1000, 0x1003].repeat(5)[..], &[0x1000]].concat(),
            "{decoder}"
        );
    }
}

#[test]
fn the_path_does_not_resume_at_a_far_tip_that_may_be_deferred() {
    const KERNEL: u64 = 0xffff_ffff_8100_0000;
    let code = [(0x1000, b"\xff\xe0".to_vec()), (KERNEL, b"\x90\x75\xfd\x90\x90".to_vec())];
    // Missing code makes a syscall. Any number of the eight outcomes may be turns of the kernel's loop.
    let (into_missing_code, not_taken) = (ip(TIP, 0x7000), b"\x04");
    let end = [ip(FUP, KERNEL + 4), TIP_PGD.to_vec()].concat();
    let packets = stream(&[&into_missing_code, &long_tnt_all_taken(8), &ip(TIP, KERNEL), not_taken, &end]);
    let scratch = Scratch::new();
    for decoder in DECODERS {
        convert(&scratch, &packets, &code, &["--ignore-decode-failures", "--decoder", decoder])
            .success()
            .says("1 gap");
        assert_eq!(scratch.addresses(&["trace"]), [0x1000], "{decoder}");
    }
}

#[test]
fn an_overflow_may_take_the_mode_packet() {
    let mov_rax_rbx_then_nop = [(0x1000, b"\x48\x89\xd8\x90\xc3".to_vec())];
    let scratch = Scratch::new();
    // It cuts the PSB+ short, or comes after one that was written while tracing was off.
    for rest_of_header in [b"".as_slice(), b"\x02\x23"] {
        let packets =
            [&b"\x02\x82".repeat(8)[..], rest_of_header, OVF, &ip(FUP, 0x1000), &ip(FUP, 0x1004), TIP_PGD]
                .concat();
        for decoder in DECODERS {
            convert(&scratch, &packets, &mov_rax_rbx_then_nop, &["--decoder", decoder]).success();
            assert_eq!(scratch.addresses(&["trace"]), [0x1000, 0x1003], "{decoder}");
        }
    }
}

#[test]
fn an_overflow_begins_where_the_last_packet_led() {
    let scratch = Scratch::new();
    let packets = stream(&[&ip(TIP, 0x1003), OVF]);
    for decoder in DECODERS {
        convert(&scratch, &packets, &[(0x1000, b"\xff\xe0\x90\xc3".to_vec())], &["--decoder", decoder])
            .success();
        let listing = scratch.ptreport(&["view", "trace"]).success().text();
        assert!(listing.contains("overflow in the CPU, from 0x1003"), "{decoder}: {listing}");
    }
}

#[test]
fn a_stay_in_an_unexplained_guest_is_a_gap_even_without_a_branch() {
    const HOST: u64 = 0xffff_ffff_e000_0000;
    const GUEST: u64 = 0xffff_ffff_d000_0000;
    let pip = |is_guest: bool| (0x4302 | u64::from(is_guest) << 16 | 0x80 << 17).to_le_bytes().to_vec();
    let code = [(0x1000, b"\xff\xe0".to_vec()), (HOST, b"\x0f\x01\xc3\x90\x90".to_vec())];
    let enter = [ip(TIP, HOST), pip(true), ip(TIP, GUEST)].concat();
    let exit_at = |address| [ip(FUP, address), pip(false), ip(TIP, HOST + 3)].concat();
    let interrupt = [ip(FUP, GUEST), ip(TIP, GUEST + 64)].concat();
    let branch = ip(TIP, GUEST + 64);
    let end = [ip(FUP, HOST + 4), TIP_PGD.to_vec()].concat();
    let other_code = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/kept/family/recording");
    let scratch = Scratch::new();
    let markers = || {
        let listing = scratch.ptreport(&["view", "trace"]).success().text();
        let lines = listing.lines().filter(|line| line.contains("[kernel "));
        lines.map(str::to_owned).collect::<Vec<_>>()
    };
    for stay in
        [exit_at(GUEST), [interrupt, exit_at(GUEST + 64)].concat(), [branch, exit_at(GUEST + 64)].concat()]
    {
        let packets = stream(&[&enter, &stay, &end]);
        convert(&scratch, &packets, &code, &[]).success().says("1 gap: guest code not supplied");
        let without_code = markers();
        assert!(!without_code.is_empty());
        for decoder in DECODERS {
            let converted =
                convert(&scratch, &packets, &code, &["--guest", other_code, "--decoder", decoder]);
            converted.success().says("1 gap: guest code not supplied");
            assert_eq!(scratch.addresses(&["trace"]), [0x1000, HOST, HOST + 3], "{decoder}");
            // The exit is no interrupt of the host's.
            assert_eq!(markers(), without_code, "{decoder}");
        }
    }
}

/// The decoder copies the path where packets repeat, and that is right only if the calls under way are the same too.
#[test]
fn the_same_packets_return_to_whoever_called() {
    const JMP_RAX: &[u8] = b"\xff\xe0";
    let (callers, function, ret, branch) = ([0x1002, 0x1009], 0x1010, 0x1012, 0x1013);
    let (calls, jne_over_nop) = ([b"\xe8\x09\0\0\0", b"\xe8\x02\0\0\0"], b"\x75\x01\x90");
    let code =
        [JMP_RAX, calls[0], JMP_RAX, calls[1], JMP_RAX, JMP_RAX, b"\xc3", jne_over_nop, JMP_RAX].concat();
    let taken = b"\x06".to_vec();
    let mut random = fastrand::Rng::with_seed(16);
    let (mut packets, mut expected) = (Vec::new(), Vec::new());
    for _ in 0..400 {
        let caller = callers[usize::from(random.u8(..3) == 0)];
        packets.push(ip(TIP, caller));
        expected.extend([0x1000, caller, function]);
        for _ in 0..random.usize(8..11) {
            let mut both = [ip(TIP, branch), taken.clone()];
            // Now and then the TIP is deferred.
            both.rotate_left(usize::from(random.u8(..40) == 0));
            packets.extend([both.concat(), ip(TIP, function)]);
            expected.extend([branch, branch + 3, function]);
        }
        packets.extend([ip(TIP, ret), taken.clone(), ip(TIP, 0x1000)]);
        expected.extend([ret, caller + 5]);
    }
    let packets = stream(&[&packets.concat(), &ip(FUP, 0x1000), TIP_PGD]);
    let scratch = Scratch::new();
    for decoder in DECODERS {
        convert(&scratch, &packets, &[(0x1000, code.clone())], &["--decoder", decoder]).success();
        assert_eq!(scratch.addresses(&["trace"]), expected, "{decoder}");
    }
}
