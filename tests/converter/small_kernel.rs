//! Makes up recordings of `small_kernel.S`, with every packet placed by the test.

use std::collections::BTreeMap;

use ptrec_raw::{
    Address, CodeRecord, CodeSource, Event, EventKind, Generation, Hardware, Header, Pid, Record,
    RecordingWriter, SpaceId, StreamId, StreamOffset, Ticks, Tid,
};
use ptrec_trace::Trace;

use crate::encoder::{Encoder, FUP, TIP, TIP_PGD, TIP_PGE};
use crate::read;
use crate::support::Scratch;

const USER: u64 = 0x40_1000;
pub const KERNEL: u64 = 0xffff_ffff_8100_0000;
pub const BUILD_ID: &str = "0123456789abcdef";

/// One thread's packets and events, for the code of `small_kernel.S`.
pub struct Stream {
    pub scratch: Scratch,
    pub labels: BTreeMap<String, u64>,
    packets: Encoder,
    pub events: Vec<Event>,
}

impl Stream {
    /// `returns` is the macro that chooses how the kernel's functions return.
    pub fn new(returns: &str) -> Self {
        let scratch = Scratch::new();
        let layout = format!("-Wl,-Ttext={USER:#x},--section-start=.kernel={KERNEL:#x}");
        let program = scratch.compile("converter/small_kernel.S", &[&format!("-D{returns}"), &layout]);
        for section in [".text", ".kernel"] {
            scratch.run("objcopy", &["-O", "binary", "-j", section, &program, section]).success();
        }
        let table = scratch.run("nm", &[&program]).success().text();
        let label = |line: &str| (line[19..].to_owned(), u64::from_str_radix(&line[..16], 16).unwrap());
        let mut packets = Encoder::new(0);
        packets.synchronize(None);
        let mut stream =
            Self { scratch, labels: table.lines().map(label).collect(), packets, events: Vec::new() };
        stream.anchor(EventKind::Generation { space: SpaceId(0), generation: Generation(0) });
        stream
    }

    pub fn packet(&mut self, kind: u8, label: &str) -> &mut Self {
        self.packets.packet(kind, Some(self.labels[label]));
        self
    }

    /// The targets of the next indirect branches and returns.
    pub fn go(&mut self, labels: &str) -> &mut Self {
        labels.split_whitespace().fold(self, |stream, label| stream.packet(TIP, label))
    }

    pub fn interrupt(&mut self, before: &str, entry: &str) -> &mut Self {
        self.packet(FUP, before).packet(TIP, entry)
    }

    pub fn disable(&mut self) -> &mut Self {
        self.packets.packet(TIP_PGD, None);
        self
    }

    pub fn anchor(&mut self, kind: EventKind) -> &mut Self {
        let anchor = Some(StreamOffset(self.packets.bytes.len() as u64));
        self.events.push(Event { anchor, time: Ticks(0), kind });
        self
    }

    /// From the start of `__schedule` to just before its return, with the thread off its CPU in between.
    pub fn switch(&mut self) -> &mut Self {
        self.go("pt_event_stop").packet(FUP, "at_stop").disable();
        self.anchor(EventKind::SwitchOut { preempted: true }).anchor(EventKind::SwitchIn { cpu: 0 });
        self.packet(TIP_PGE, "at_start").go("at_started helper at_enabled at_switched_in at_finished")
    }

    /// A timer interrupt that takes the thread off its CPU.
    pub fn preempt(&mut self, before: &str) -> &mut Self {
        self.interrupt(before, "asm_sysvec_timer").switch().go("at_iret").go(before)
    }

    /// Writes the recording `out`, with these further records, and converts it.
    pub fn convert(&mut self, has_user_code: bool, records: &[Record]) -> Trace {
        self.anchor(EventKind::Detach);
        let hardware = Hardware { user: has_user_code, kernel: true, ..Hardware::default() };
        let header = Header { engine: "pt".to_owned(), hardware: Some(hardware), ..Header::default() };
        let writer = RecordingWriter::create(&self.scratch.path("out"), &header).unwrap();
        let functions = self.labels.iter().filter(|(name, at)| **at >= KERNEL && !name.starts_with("at_"));
        let kallsyms: String = functions.map(|(name, address)| format!("{address:x} t {name}\n")).collect();
        let code = |space, address, section, path: &str| {
            let bytes = read(&self.scratch, section);
            let image = writer.add_image(bytes.as_slice()).unwrap().0;
            let source =
                CodeSource::Image { image, offset: 0, length: bytes.len() as u64, path: path.into() };
            Record::Code(CodeRecord { space, generation: Generation(0), address: Address(address), source })
        };
        let common = [
            Record::KernelSymbols {
                image: writer.add_image(format!("build-id {BUILD_ID}\n{kallsyms}").as_bytes()).unwrap().0,
            },
            code(SpaceId(0), USER, ".text", "/writer"),
            code(SpaceId::KERNEL, KERNEL, ".kernel", "[kernel]"),
        ];
        writer.append(&[&common, records, &[Record::End { status: None }]].concat()).unwrap();
        writer.stream(StreamId(0)).append(&self.packets.bytes, &self.events).unwrap();
        self.scratch.raw2trace(&["out"]).success();
        self.scratch.ptreport(&["check", "out"]).success();
        Trace::open(self.scratch.path("out")).unwrap()
    }

    pub fn convert_thread(&mut self, has_user_code: bool) -> Trace {
        let (pid, tid, name) = (Pid(7), Tid(7), b"writer".to_vec());
        self.convert(has_user_code, &[Record::Stream { id: StreamId(0), pid, tid, name, time: Ticks(0) }])
    }
}
