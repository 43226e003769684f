//! The lengths of instructions in the VEX, EVEX and REX2 maps, most of which are newer than the decoder's tables.

use std::collections::BTreeMap;

use fastrand::Rng;
use ptrec_trace::{Entry, GapCause, MarkerKind, Trace};

use crate::encoder::{Encoder, TIP_PGD, TIP_PGE};
use crate::support::Scratch;
use crate::{DECODERS, convert};

const BASE: u64 = 0x1000;
/// It serves as any displacement and immediate, and what is left of it is one `ret`, which ends the path.
const TAIL: &[u8] = b"\x66\x66\x66\x66\x66\x66\x66\x66\x66\x66\x66\xc3";
/// How many encodings of each opcode are tried. `LENGTH_VARIANTS` asks for more.
const VARIANTS: usize = 12;

/// Code that holds the starts of instructions, each followed by [`TAIL`].
struct Samples {
    code: Vec<u8>,
    addresses: Vec<u64>,
}

impl Samples {
    fn new(starts: &[Vec<u8>]) -> Self {
        let (mut code, mut addresses) = (Vec::new(), Vec::new());
        for start in starts {
            addresses.push(BASE + code.len() as u64);
            code.extend(start.iter().chain(TAIL));
        }
        Self { code, addresses }
    }

    /// Converts packets that run each sample. Where one has no length, its address must be a gap's.
    fn lengths(&self, scratch: &Scratch, decoder: &str) -> Vec<Option<usize>> {
        let mut encoder = Encoder::new(0);
        for &address in &self.addresses {
            // Gaps with no instruction between them would be one.
            encoder.synchronize(None);
            for start in [BASE + self.code.len() as u64 - 1, address] {
                encoder.packet(TIP_PGE, Some(start));
                encoder.packet(TIP_PGD, None);
            }
        }
        let options = ["--ignore-decode-failures", "--decoder", decoder];
        convert(scratch, &encoder.bytes, &[(BASE, self.code.clone())], &options).success();
        let (trace, mut found) = (Trace::open(scratch.path("trace")).unwrap(), BTreeMap::new());
        for chunk in trace.chunks() {
            for entry in trace.read(chunk).unwrap().entries() {
                match entry {
                    Entry::Instruction(executed) => {
                        let instruction = executed.instruction;
                        found.insert(instruction.address.0, Some(usize::from(instruction.length)));
                    }
                    Entry::Marker(marker) => {
                        if let MarkerKind::Gap(gap) = &marker.kind
                            && gap.cause == GapCause::InvalidInstruction
                        {
                            found.extend(gap.address.map(|address| (address.0, None)));
                        }
                    }
                }
            }
        }
        let at =
            |address| *found.get(address).unwrap_or_else(|| panic!("neither code nor a gap at {address:#x}"));
        self.addresses.iter().map(at).collect()
    }
}

#[test]
fn new_instructions_have_their_true_length_and_unassigned_ones_are_gaps() {
    let measured: &[(&str, &[u8])] = &[
        ("tdphf8ps, in VEX map 5", b"\xc4\xe5\x61\xfd\xd1"),
        ("tdpbf8ps", b"\xc4\xe5\x60\xfd\xd1"),
        ("urdmsr, in VEX map 7", b"\xc4\xe7\x7b\xf8\xc0\x1b\0\0\0"),
        ("urdmsr, in EVEX map 7", b"\x62\xff\x7f\x08\xf8\xc0\x1b\0\0\0"),
        ("add r16, r17, r18, in EVEX map 4", b"\x62\xec\xfc\x10\x01\xd1"),
        ("add with a 32-bit constant", b"\x62\xf4\x7c\x10\x81\xc0\x78\x56\x34\x12"),
        ("add with a 16-bit constant", b"\x62\xf4\x7d\x10\x81\xc0\x34\x12"),
        ("add with a 16-bit prefix that W overrides", b"\x62\xf4\xfd\x10\x81\xc0\x78\x56\x34\x12"),
        ("ctest with a constant", b"\x62\xf4\x04\x04\xf6\xc0\x01"),
        ("neg, in the same group", b"\x62\xf4\x7c\x10\xf6\xd8"),
        ("vaddbf16, in EVEX map 5", b"\x62\xf5\x75\x48\x58\x44\x24\x01"),
        ("vmovups from [r16], in EVEX map 1", b"\x62\xf9\x7c\x48\x10\x00"),
        ("mov r16, a 64-bit constant", b"\xd5\x18\xb8\x01\x02\x03\x04\x05\x06\x07\x08"),
        ("movrs, in map 2", b"\x48\x0f\x38\x8b\x04\x24"),
    ];
    let unassigned: &[(&str, &[u8])] = &[
        ("VEX map 0", b"\xc4\xe0\x78\x10\xc0"),
        ("VEX map 4", b"\xc4\xe4\x78\x10\xc0"),
        ("another opcode in VEX map 5", b"\xc4\xe5\x78\x10\xc0"),
        ("VEX map 6", b"\xc4\xe6\x78\x10\xc0"),
        ("another opcode in VEX map 7", b"\xc4\xe7\x78\x10\xc0"),
        ("VEX map 31", b"\xc4\xff\x78\x10\xc0"),
        ("VEX before a jump's opcode", b"\xc5\xf8\x80\xc0"),
        ("EVEX map 0", b"\x62\xf0\x7c\x08\x10\xc0"),
        ("EVEX before an indirect jump's opcode", b"\x62\xf4\x7c\x08\xff\xe0"),
        ("REX2 before a jump", b"\xd5\x00\xeb\x00"),
        ("REX2 before a prefix", b"\xd5\x00\x66\x90"),
        ("REX2 before an escape", b"\xd5\x80\x38\x00\xc0"),
        ("a free opcode in map 1", b"\x0f\x04"),
    ];
    let cases = [measured, unassigned].concat();
    let samples = Samples::new(&cases.iter().map(|(_, bytes)| bytes.to_vec()).collect::<Vec<_>>());
    for decoder in DECODERS {
        for (case, length) in cases.iter().zip(samples.lengths(&Scratch::new(), decoder)) {
            let expected = measured.contains(case).then_some(case.1.len());
            // What libipt would misread is a gap under that decoder.
            let is_excused = *decoder == "libipt" && length.is_none();
            assert!(length == expected || is_excused, "{}: {decoder} gives {length:?}", case.0);
        }
    }
}

/// The start of an instruction with this opcode in each map, up to its ModRM byte.
fn in_every_map(opcode: u8, random: &mut Rng) -> Vec<Vec<u8>> {
    // Most instructions are valid only with the register fields that they do not use left at their defaults.
    let mut bits = |free: u8, default: u8| match random.u8(..4) {
        0 => random.u8(..),
        _ => random.u8(..) & free | default,
    };
    let mut starts = vec![vec![0xc5, bits(0x07, 0xf8)]];
    for map in 0..8 {
        starts.push(vec![0xc4, bits(0, 0xe0) & 0xe0 | map, bits(0x87, 0x78)]);
        starts.push(vec![0x62, bits(0, 0xf0) & 0xf8 | map, bits(0x83, 0x7c), bits(0x74, 0x08)]);
    }
    for map in 0..2 {
        starts.push(vec![0xd5, bits(0xff, 0) & 0x7f | map << 7]);
        starts.push(vec![
            [0x66, 0x67, 0xf2, 0xf3][usize::from(bits(0xff, 0) % 4)],
            0xd5,
            bits(0xff, 0) & 0x7f | map << 7,
        ]);
    }
    for start in &mut starts {
        start.extend([opcode, bits(0x3f, 0) | bits(0xc0, 0)]);
    }
    starts
}

/// Whether objdump gives a name to encodings of this opcode that no CPU runs. Those may be gaps.
fn objdump_accepts_invalid_forms(start: &[u8]) -> bool {
    match *start {
        // `vzeroupper` and `vzeroall` with a prefix.
        [0xc4 | 0xc5, .., last, 0x77, _] => last & 3 != 0,
        // It looks up the free opcodes of VEX map 7 in map 5.
        [0xc4, first, _, opcode, _] => first & 7 == 7 && !matches!(opcode, 0xf6 | 0xf8),
        [0xc5 | 0x62, ..] => false,
        // After REX2: other prefixes, segment registers that do not exist, and opcodes that are free today.
        [.., ..0x80, opcode, _] => {
            matches!(opcode, 0x40..=0x4f | 0x62 | 0xc4 | 0xc5 | 0x8c | 0x8e | 0xd6 | 0xdb)
        }
        // Control and debug registers that do not exist, `extrq` with any ModRM byte, and in binutils 2.44 `getsec`,
        // whose row APX reserves.
        [.., opcode, _] => matches!(opcode, 0x20..=0x23 | 0x37 | 0x78),
        _ => false,
    }
}

/// An objdump that knows APX, as binutils 2.42 and later do, also checks EVEX map 4 and REX2. `OBJDUMP` may name one.
#[test]
fn every_length_equals_that_of_objdump() {
    let variants = std::env::var("LENGTH_VARIANTS").map_or(VARIANTS, |count| count.parse().unwrap());
    let (scratch, mut random) = (Scratch::new(), Rng::with_seed(1));
    let opcodes = (0..variants).flat_map(|_| 0..=u8::MAX);
    let starts: Vec<Vec<u8>> = opcodes.flat_map(|opcode| in_every_map(opcode, &mut random)).collect();
    let samples = Samples::new(&starts);
    let ours = samples.lengths(&scratch, "fast");

    let objdump = std::env::var("OBJDUMP").unwrap_or("objdump".to_owned());
    let options =
        ["-D", "-bbinary", "-mi386:x86-64", "-Mintel64", "--insn-width=16", &format!("{BASE:x}.img")];
    let listing = scratch.run(objdump, &options).success().text();
    let (mut compared, mut differences) = (0, Vec::new());
    for line in listing.lines() {
        let [offset, bytes, text] = line.split('\t').collect::<Vec<_>>()[..] else { continue };
        let address = BASE + u64::from_str_radix(offset.trim().trim_end_matches(':'), 16).unwrap();
        let Ok(index) = samples.addresses.binary_search(&address) else { continue };
        let (start, theirs) = (&starts[index], bytes.split_whitespace().count());
        // objdump also prints prefixes that stand alone, and reads on after `fwait` for an x87 instruction.
        let is_fwait = matches!(start[..], [.., 0xd5, ..0x80, 0x9b, _]);
        if text.contains("bad") || theirs < start.len() - 1 || is_fwait {
            continue;
        }
        if ours[index].is_none() && objdump_accepts_invalid_forms(start) {
            continue;
        }
        compared += 1;
        if ours[index] != Some(theirs) {
            differences.push(format!("{} ({text}) has {theirs} bytes, not {:?}", bytes.trim(), ours[index]));
        }
    }
    println!("objdump knows {compared} of {} encodings", starts.len());
    assert!(differences.is_empty(), "{} differ:\n{}", differences.len(), differences.join("\n"));
    assert!(compared > 1000, "objdump knows only {compared} encodings");
}
