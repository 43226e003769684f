//! The decoder's specification, as examples. Each `.case` file beside this one is a test, which is run with our decoder
//! and, if it is built in, with libipt.
//!
//! A case has comments, which begin with `#`, and two sections:
//!
//! - `code` has a line for each instruction: its address, its bytes and its assembly, separated by two or more spaces.
//!   The line `bits 32` says how the following ones are meant. The mnemonic and any direct target are checked.
//! - `packets | path` has two columns. The left one is the stream: see [`packets`]. The right one is all that the
//!   decoder must make of it, in order. Each is read from top to bottom, and they are aligned only to help the reader.
//!
//! Both columns separate their items by commas or lines. All numbers are hexadecimal. A path's items are:
//!
//! | Item | Meaning |
//! |---|---|
//! | `1000` | the instruction at this address ran |
//! | `1000 taken` | the same, for a conditional branch that was taken |
//! | `enable 1000` | the path begins or resumes |
//! | `disable` | tracing ended at a near branch |
//! | `far to 2000`, `far to untraced` | the instruction before was a far branch |
//! | `async at 1000 to 2000`, `async at 1000 to untraced` | control left before the instruction at 1000 |
//! | `begin`, `commit`, `abort` | a step of a transaction |
//! | `ptwrite 2a` | a `ptwrite` instruction's value |
//! | `gap at 1000: missing code` | instructions are missing |

mod packets;

use iced_x86::{Decoder, DecoderOptions};
use ptrec_raw::{Address, Generation, Pid, SpaceId, StreamOffset, Ticks, Tid};
use ptrec_trace::Flow;

use super::{BatchDecoder, Bodies, DecodeInputs, DecodedPath, DecoderKind, DecoderSettings, NoteKind};
use crate::memory::{Kernels, Layer, LayerBytes, Memory, SpaceDraft};
use crate::source::{Batch, BatchEnd, Capabilities, PacketClock, PacketStream, StreamOwner};

macro_rules! cases {
    ($($name:ident)*) => {
        $(
            #[test]
            fn $name() {
                check(include_str!(concat!(stringify!($name), ".case")));
            }
        )*

        #[test]
        fn every_file_is_a_test() {
            let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/decode/cases")).unwrap();
            for file in folder.map(|entry| entry.unwrap().file_name().into_string().unwrap()) {
                let Some(name) = file.strip_suffix(".case") else { continue };
                assert!([$(stringify!($name)),*].contains(&name), "{file} is not in the list of cases");
            }
        }
    };
}

cases! {
    short_tnt long_tnt direct_branches indirect_branches compressed_return uncompressed_return
    call_to_next_instruction ip_compression deferred_tip psb_in_mid_stream async_event async_disable syscall
    traced_syscall address_filter mode_exec transaction ptwrite overflow overflow_loses_deferred_tip
    missing_code contradiction return_without_call uncounted_loop cut_short
}

#[derive(Default)]
struct Case<'a> {
    /// Each instruction's address and bytes.
    code: Vec<(Address, Vec<u8>)>,
    packets: Vec<&'a str>,
    path: Vec<&'a str>,
}

impl<'a> Case<'a> {
    fn parse(text: &'a str) -> Self {
        let mut case = Self::default();
        let mut bits = 64;
        let items = |column: &'a str| column.split(',').map(str::trim).filter(|item| !item.is_empty());
        for line in text.lines().map(|line| line.split('#').next().unwrap().trim()) {
            if let Some((packets, path)) = line.split_once('|') {
                if packets.trim() != "packets" {
                    case.packets.extend(items(packets));
                    case.path.extend(items(path));
                }
            } else if let Some(number) = line.strip_prefix("bits ") {
                bits = number.parse().unwrap();
            } else if !line.is_empty() && line != "code" {
                case.code.push(parse_instruction(line, bits));
            }
        }
        case
    }

    fn memory(&self) -> Memory {
        let mut user = SpaceDraft::default();
        let mut kernel = SpaceDraft::default();
        for (address, bytes) in &self.code {
            let space = if address.is_kernel() { &mut kernel } else { &mut user };
            let length = bytes.len() as u64;
            space.layers.push(Layer::new(
                *address,
                length,
                Generation(0),
                LayerBytes::Generated(bytes.clone()),
            ));
        }
        let mut memory = Memory::default();
        memory.add(SpaceId(0), user);
        memory.add(SpaceId::KERNEL, kernel);
        memory
    }

    fn batch(&self) -> Batch {
        let bytes: Vec<u8> = self.packets.iter().flat_map(|packet| packets::encode(packet)).collect();
        Batch {
            stream: 0,
            time: Ticks(0),
            clock: PacketClock::default(),
            offset: StreamOffset(0),
            length: bytes.len(),
            bytes,
            generation: (SpaceId(0), Generation(0)),
            anchored: Vec::new(),
            unanchored: Vec::new(),
            spans: Vec::new(),
            end: BatchEnd::Last,
            stored_length: 0,
        }
    }
}

/// Reads a line of code, and makes sure that its assembly is that of its bytes.
fn parse_instruction(line: &str, bits: u32) -> (Address, Vec<u8>) {
    let columns: Vec<&str> = line.split("  ").map(str::trim).filter(|column| !column.is_empty()).collect();
    let [address, bytes, assembly] = columns[..] else { panic!("`{line}` is no instruction") };
    let address = packets::number(address);
    let bytes = hex::decode(bytes.replace(' ', "")).unwrap();
    let instruction = Decoder::with_ip(bits, &bytes, address, DecoderOptions::NONE).decode();
    let (mnemonic, operands) = assembly.split_once(' ').unwrap_or((assembly, ""));
    assert_eq!(instruction.len(), bytes.len(), "{line}");
    assert_eq!(format!("{:?}", instruction.mnemonic()).to_lowercase(), mnemonic, "{line}");
    if instruction.near_branch_target() != 0 {
        assert_eq!(instruction.near_branch_target(), packets::number(operands), "{line}");
    }
    (Address(address), bytes)
}

fn with_inputs(case: &Case, work: impl FnOnce(DecodeInputs)) {
    let owner = StreamOwner::Thread(Pid(1), Tid(1));
    work(DecodeInputs {
        capabilities: &Capabilities::of_bare_packets(None),
        streams: &[PacketStream::new(owner, 0, || Ok(Box::new(std::iter::empty())))],
        memory: &case.memory(),
        kernels: &Kernels::default(),
        address_filters: &[],
    })
}

/// libipt gets the packets with one bit changed. If it then finds other instructions, `--verify` must look closer.
#[cfg(feature = "libipt")]
#[test]
fn libipt_confirms_only_the_same_instructions() {
    for text in [
        include_str!("short_tnt.case"),
        include_str!("indirect_branches.case"),
        include_str!("compressed_return.case"),
        include_str!("async_event.case"),
    ] {
        let case = Case::parse(text);
        with_inputs(&case, |inputs| {
            let bodies = Bodies::new(0);
            let settings = DecoderSettings { kind: DecoderKind::Libipt, verify: false };
            let mut decoder = BatchDecoder::new(inputs, bodies.clone(), settings);
            let instructions = |path: &DecodedPath| {
                let blocks = path.passes.iter().flat_map(|run| path.blocks_of(*run));
                Vec::from_iter(
                    blocks.flat_map(|block| block.instructions(&bodies)).map(|(address, _)| address),
                )
            };
            let batch = case.batch();
            let (ours, is_confirmed) = decoder.decode_and_confirm(&batch, &batch.bytes);
            assert!(is_confirmed, "{text}");
            let mut differences = 0;
            for bit in 8 * ptrec_raw::packet::PSB.len()..8 * batch.length {
                let mut changed = case.batch();
                changed.bytes[bit / 8] ^= 1 << (bit % 8);
                let theirs = decoder.decode(&changed).unwrap();
                if instructions(&theirs) != instructions(&ours) {
                    differences += 1;
                    assert!(!decoder.decode_and_confirm(&batch, &changed.bytes).1, "bit {bit} of {text}");
                }
            }
            assert!(differences > 0, "{text}");
        });
    }
}

fn check(text: &str) {
    let case = Case::parse(text);
    with_inputs(&case, |inputs| check_decoders(&case, inputs));
}

fn check_decoders(case: &Case, inputs: DecodeInputs) {
    let libipt = cfg!(feature = "libipt").then_some(DecoderKind::Libipt);
    for kind in [DecoderKind::Fast].into_iter().chain(libipt) {
        let bodies = Bodies::new(0);
        let mut decoder = BatchDecoder::new(inputs, bodies.clone(), DecoderSettings { kind, verify: false });
        // The second time, our decoder takes what it can from its cache of blocks.
        for round in ["first", "second"] {
            let path = decoder.decode(&case.batch()).unwrap();
            assert_eq!(describe(&path, &bodies), case.path, "{kind:?}, the {round} time");
        }
    }
}

fn describe(path: &DecodedPath, bodies: &Bodies) -> Vec<String> {
    let mut items = Vec::new();
    let mut notes = path.notes.iter().peekable();
    for pass in 0..=path.passes.len() {
        while let Some(note) = notes.next_if(|note| note.pass == pass) {
            items.extend(describe_note(&note.kind));
        }
        for edge in path.passes.get(pass).into_iter().flat_map(|run| path.runs.get(*run)) {
            for (address, encoding) in path.blocks[edge.block()].instructions(bodies) {
                let is_taken = encoding.flow == Flow::Conditional && edge.is_taken();
                items.push(format!("{:x}{}", address.0, if is_taken { " taken" } else { "" }));
            }
        }
    }
    items
}

fn describe_note(note: &NoteKind) -> Option<String> {
    let target = |to: &Option<Address>| to.map_or("untraced".to_owned(), |to| format!("{:x}", to.0));
    Some(match note {
        NoteKind::Exit(_) => return None,
        NoteKind::Enable(address) => format!("enable {:x}", address.0),
        NoteKind::Disable => "disable".to_owned(),
        NoteKind::Far { to, .. } => format!("far to {}", target(to)),
        NoteKind::Async { from, to } => format!("async at {:x} to {}", from.0, target(to)),
        NoteKind::Transaction(step) => format!("{step:?}").to_lowercase(),
        NoteKind::PtWrite(value) => format!("ptwrite {value:x}"),
        NoteKind::Gap(gap) => format!("gap at {}: {}", target(&gap.gap.address), gap.gap.cause),
        other => format!("{other:?}"),
    })
}
