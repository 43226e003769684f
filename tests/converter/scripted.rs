//! Writes a recording with addresses, of a thread whose instructions and accesses a test dictates.

use std::path::Path;

use ptrec_raw::addresses::PieceWriter;
use ptrec_raw::packet::PacketWriter;
use ptrec_raw::*;
use ptrec_trace::{Entry, MarkerKind, Trace};

/// `mov rax, [rbx]`, `add [rcx], rax`, and a `jnz` back to the first.
const LOOP: (Address, &[u8]) = (Address(0x1000), b"\x48\x8b\x03\x48\x01\x01\x75\xf8");
/// `push rax`, and a `jmp` back to it. This writes no packets.
const CYCLE: (Address, &[u8]) = (Address(0x2000), b"\x50\xeb\xfd");
const STREAM: StreamId = StreamId(0);

/// An instruction's address, and those of its accesses. It has `None` for those if they were lost.
pub type Retired = (u64, Option<Vec<u64>>);

pub struct Scripted {
    writer: RecordingWriter,
    stream: StreamWriter,
    packets: PacketWriter,
    events: Vec<Event>,
    pieces: PieceWriter,
    /// The next instruction, while tracing is on.
    next: Option<Address>,
    latest_word: u64,
    /// What [`Self::turns`] has run.
    pub retired: Vec<Retired>,
}

impl Scripted {
    pub fn new(folder: &Path) -> Self {
        let header = Header { engine: "soft".into(), has_addresses: true, ..Header::default() };
        let writer = RecordingWriter::create(folder, &header).unwrap();
        let code = |(address, bytes): (Address, &[u8])| {
            let source = CodeSource::Generated(bytes.to_vec());
            Record::Code(CodeRecord { space: SpaceId(0), generation: Generation(0), address, source })
        };
        let thread =
            Record::Stream { id: STREAM, pid: Pid(7), tid: Tid(7), name: Vec::new(), time: Ticks(1) };
        writer.append(&[thread, code(LOOP), code(CYCLE)]).unwrap();
        let mut this = Self {
            stream: writer.stream(STREAM),
            writer,
            packets: PacketWriter::default(),
            events: Vec::new(),
            pieces: PieceWriter::default(),
            next: None,
            latest_word: 0,
            retired: Vec::new(),
        };
        this.psb();
        this
    }

    pub fn psb(&mut self) -> &mut Self {
        self.event(EventKind::Generation { space: SpaceId(0), generation: Generation(0) });
        self.pieces.begin_period(self.packets.offset());
        self.packets.burst(1).psb_plus(self.next);
        self
    }

    /// Goes round the loop, which has three instructions and three words.
    pub fn turns(&mut self, count: usize) -> &mut Self {
        for _ in 0..count {
            let words = self.new_words(3);
            self.retired.extend(
                [(0x1000, &words[..1]), (0x1003, &words[1..]), (0x1006, &[])]
                    .map(|(at, words)| (at, Some(words.to_vec()))),
            );
            self.turn_without_words();
        }
        self
    }

    /// Goes round the loop as an engine with a bug would.
    pub fn turn_without_words(&mut self) -> &mut Self {
        if self.next.replace(LOOP.0).is_none() {
            self.packets.burst(1).tip_pge(LOOP.0);
        }
        self.packets.burst(1).tnt(1, 1);
        self
    }

    /// Goes round the cycle, and gives the words: one for each turn.
    pub fn cycle(&mut self, turns: u64) -> Vec<u64> {
        // Nothing else would explain the jumps to the cycle and back.
        self.pause().event(EventKind::Filtered);
        self.packets.burst(1).tip_pge(CYCLE.0);
        self.packets.burst(1).fup_tip_pgd(CYCLE.0);
        self.event(EventKind::Loop { turns });
        self.event(EventKind::Filtered);
        self.new_words(turns)
    }

    /// Adds words, whatever the packets say.
    pub fn new_words(&mut self, count: u64) -> Vec<u64> {
        let words = Vec::from_iter((1..=count).map(|index| self.latest_word + 8 * index));
        self.latest_word += 8 * count;
        self.pieces.add_literal(&words);
        words
    }

    /// The thread is lost while it runs.
    pub fn overflow(&mut self) -> &mut Self {
        self.packets.burst(1).ovf();
        self.next = None;
        self
    }

    pub fn pause(&mut self) -> &mut Self {
        if let Some(next) = self.next.take() {
            self.packets.burst(1).fup_tip_pgd(next);
        }
        self
    }

    fn event(&mut self, kind: EventKind) {
        self.events.push(Event { anchor: Some(self.packets.offset()), time: Ticks(1), kind });
    }

    /// Ends the piece, and writes it after `edit` has had it.
    pub fn edit_piece(&mut self, edit: impl FnOnce(&mut StoredPiece)) -> &mut Self {
        if let Some(piece) = self.pieces.take() {
            let mut piece = StoredPiece::pack(&piece, FASTEST_LEVEL).unwrap();
            edit(&mut piece);
            self.writer.addresses(STREAM).append(&piece).unwrap();
        }
        self
    }

    pub fn lose_piece(&mut self) -> &mut Self {
        self.pieces.take().unwrap();
        self
    }

    pub fn flush(&mut self) -> &mut Self {
        self.edit_piece(|_| {});
        self.stream.append(self.packets.take(), &std::mem::take(&mut self.events)).unwrap();
        self
    }

    pub fn finish(&mut self) {
        self.pause().event(EventKind::Detach);
        self.flush().writer.append(&[Record::End { status: None }]).unwrap();
    }
}

/// What a trace says of each instruction. Every chunk that lacks addresses must have their gap at its start.
pub fn retired_in(trace: &Path) -> Vec<Retired> {
    let trace = Trace::open(trace).unwrap();
    assert!(trace.has_accesses());
    let mut retired = Vec::new();
    for info in trace.chunks() {
        let (chunk, start) = (trace.read(info).unwrap(), retired.len());
        let accesses = trace.accesses(&chunk).unwrap();
        let is_marked = trace.markers(info).unwrap().iter().any(|marker| {
            matches!(&marker.kind, MarkerKind::Gap(gap) if gap.lacks_only_addresses())
                && marker.position == info.first_instruction
        });
        assert_eq!(is_marked, accesses.is_none() && info.instructions > 0);
        let instructions = chunk.entries().filter_map(|entry| match entry {
            Entry::Instruction(it) => Some(it),
            _ => None,
        });
        retired.extend(instructions.map(|it| (it.instruction.address.0, accesses.is_some().then(Vec::new))));
        for (executed, access) in accesses.iter().flat_map(|accesses| accesses.iter()) {
            let index = start + (executed.number - info.first_instruction) as usize;
            retired[index].1.as_mut().unwrap().push(access.address.0);
        }
    }
    retired
}
