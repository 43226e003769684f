//! What the writer is given, the reader gives back; and it notices any damage.

use ptrec_trace::write::{ChunkDraft, CodeTables, EncodedSymbols, Writer};
use ptrec_trace::*;

const TURNS: u64 = 5_000_000_000;

/// `top: nop; jne top; spin: jmp spin`, entered in its middle, then interrupted in `spin`.
fn sample() -> Vec<u8> {
    let encoding =
        |bytes: &[u8], flow, distance| Encoding::new(bytes, Mode::Bits64, flow, distance, false).unwrap();
    let (nop, jne) = (encoding(&[0x90], Flow::Next, 0), encoding(&[0x75, 0xfd], Flow::Conditional, -3));
    let mut code = CodeTables::default();
    let mut step =
        |address, body: &[_], taken| Step { block: code.block(ModuleId(0), Address(address), body), taken };
    let steps = vec![
        step(0x1001, &[jne], true),
        step(0x1000, &[nop, jne], true),
        step(0x1000, &[nop, jne], false),
        step(0x1003, &[encoding(&[0xeb, 0xfe], Flow::Jump, -2)], true),
    ];
    let marker = |position, kind| Marker { position, time: Time(position), kind };
    let draft = ChunkDraft {
        instructions: 7 + TURNS,
        steps: steps.into(),
        run_ends: vec![1, 2, 3, 4],
        passes: [0, 1, 1, 2, 3].map(RunId).into(),
        exits: vec![(4, Some(Address(0x1003)))],
        repeats: vec![(4, TURNS)],
        markers: vec![
            marker(0, MarkerKind::ThreadStart),
            marker(3, MarkerKind::Time),
            marker(7 + TURNS, MarkerKind::ThreadEnd { exited: true }),
        ],
        ..ChunkDraft::default()
    };
    let mut writer = Writer::new(Vec::new()).unwrap();
    writer.append(draft.encode().unwrap()).unwrap();
    let symbols = Some(writer.add_symbols(&EncodedSymbols::new(&names()).unwrap()).unwrap());
    let mut module = Module::default();
    module.symbols = symbols;
    writer.finish(Info::default(), vec![Thread::default()], vec![module], &code).unwrap()
}

fn names() -> symbols::Symbols {
    symbols::Symbols::from_names([(0x1000, 3, b"top".as_slice())])
}

fn open(bytes: &[u8]) -> Result<Trace> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Trace::open(&file)
}

fn describe(entry: Entry) -> String {
    match entry {
        Entry::Instruction(it) => {
            format!("{} {} {} {}", it.number, it.instruction.address, it.taken, it.next.unwrap())
        }
        Entry::Marker(marker) => format!("{:?}", marker.kind),
    }
}

#[test]
fn instructions_and_markers_come_back_in_order() {
    let trace = open(&sample()).unwrap();
    let chunk = trace.read(&trace.chunks()[0]).unwrap();
    let expected = [
        "ThreadStart",
        "0 0x1001 true 0x1000",
        "1 0x1000 false 0x1001",
        "2 0x1001 true 0x1000",
        "Time",
        "3 0x1000 false 0x1001",
        "4 0x1001 true 0x1000",
        "5 0x1000 false 0x1001",
        "6 0x1001 false 0x1003",
        "7 0x1003 true 0x1003",
    ];
    assert_eq!(chunk.entries().take(10).map(describe).collect::<Vec<_>>(), expected);
    assert_eq!(chunk.entries_from(3).take(2).map(describe).collect::<Vec<_>>(), expected[4..6]);
    assert_eq!(chunk.entries_from(4).take(2).map(describe).collect::<Vec<_>>(), expected[6..8]);
    let last: Vec<_> = chunk.entries_from(6 + TURNS).map(describe).collect();
    assert_eq!(last, ["5000000006 0x1003 true 0x1003", "ThreadEnd { exited: true }"]);
}

#[test]
fn overlapping_blocks_share_instructions_and_are_counted() {
    let trace = open(&sample()).unwrap();
    assert_eq!((trace.instructions().len(), trace.encodings().len()), (3, 3));
    let counts = trace.counts(&trace.groups()[0]).unwrap();
    let counts: Vec<_> = counts.iter().map(|count| (count.executed, count.taken)).collect();
    assert_eq!(counts, [(1, 1), (3, 2), (TURNS, TURNS)]);
    assert_eq!(trace.symbols(SymbolsId(0)).unwrap(), names());
}

#[test]
fn any_flipped_missing_or_added_byte_is_noticed() {
    let whole = sample();
    let is_sound = |bytes: &[u8]| open(bytes).and_then(|trace| trace.verify_checksums()).is_ok();
    assert!(is_sound(&whole));
    for at in 0..whole.len() {
        let (before, after) = whole.split_at(at);
        assert!(!is_sound(&[before, &[after[0] ^ 1], &after[1..]].concat()), "flipped {at}");
        assert!(!is_sound(&[before, &after[1..]].concat()), "missing {at}");
        assert!(!is_sound(&[before, &[0], after].concat()), "added {at}");
        assert!(matches!(open(before), Err(Error::Truncated(_))), "cut at {at}");
    }
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let mut bytes = sample();
    bytes[8] = 2;
    assert!(matches!(open(&bytes), Err(Error::NewerFormat { version: 2, .. })));
}
