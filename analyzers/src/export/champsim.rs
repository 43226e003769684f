//! ChampSim's trace: 64 bytes an instruction, for one thread.

use std::io::Write;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use iced_x86::{InstructionInfoFactory, OpAccess, Register};
use ptrec_cli::progress_bar;
use ptrec_trace::{Encoding, Flow};

use crate::code::decode;
use crate::output::write_file;
use crate::{Analyzer, Needs, Place, Selection, Stretch};

// ChampSim tells the kinds of branch apart by how they use these three.
const STACK_POINTER: u8 = 6;
const FLAGS: u8 = 25;
const INSTRUCTION_POINTER: u8 = 26;
/// Stands for the memory operand of an indirect branch that names no register.
const SOME_REGISTER: u8 = 1;

/// Bytes 8 to 15 of a record: is it a branch, was it taken, two registers written and four read.
type Shape = [u8; 8];

pub(super) fn write(selection: &Selection, path: &Path) -> Result<()> {
    let [thread] = selection.threads().collect::<Vec<_>>()[..] else {
        bail!(
            "a ChampSim trace holds one thread; pick it with --tid, from those that `ptreport summary` lists"
        );
    };
    let extension = path.extension().unwrap_or_default();
    ensure!(
        extension != "xz" && extension != "bz2",
        "end the name in .gz, or pipe `-o -` through your compressor"
    );
    let shapes: Vec<Shape> = selection.trace().encodings().iter().map(shape).collect();
    let window = selection.window(thread.id);
    let progress = progress_bar("Exporting", window.end - window.start);
    let walk = |out: &mut dyn Write| {
        let mut writer =
            Writer { shapes: &shapes, batch: Vec::new(), out, advanced: &|count| progress.inc(count) };
        selection.walk(thread, Needs::Threads, &mut writer)?;
        writer.flush()
    };
    write_file(path, |out| {
        if extension != "gz" {
            return walk(out);
        }
        let mut compressed = GzEncoder::new(out, Compression::fast());
        walk(&mut compressed)?;
        Ok(compressed.try_finish()?)
    })
}

struct Writer<'a> {
    shapes: &'a [Shape],
    batch: Vec<[u8; 64]>,
    out: &'a mut dyn Write,
    advanced: &'a dyn Fn(u64),
}

impl Writer<'_> {
    fn flush(&mut self) -> Result<()> {
        self.out.write_all(self.batch.as_flattened())?;
        (self.advanced)(self.batch.len() as u64);
        self.batch.clear();
        Ok(())
    }
}

impl Analyzer for Writer<'_> {
    fn instructions(&mut self, stretch: &Stretch, _: &Place) -> Result<()> {
        stretch.instructions().try_for_each(|retired| {
            let mut record = [0; 64];
            record[..8].copy_from_slice(&retired.instruction.address.0.to_le_bytes());
            record[8..16].copy_from_slice(&self.shapes[retired.instruction.encoding.index()]);
            record[9] = record[8] & u8::from(retired.taken);
            self.batch.push(record);
            if self.batch.len() < 1 << 12 { Ok(()) } else { self.flush() }
        })
    }
}

fn shape(encoding: &Encoding) -> Shape {
    let (mut written, mut read) = registers(encoding);
    let others: Vec<u8> =
        read.iter().copied().filter(|it| ![STACK_POINTER, FLAGS].contains(it)).take(2).collect();
    let target = if others.is_empty() { vec![SOME_REGISTER] } else { others };
    let (jumps, calls) = (vec![INSTRUCTION_POINTER], vec![INSTRUCTION_POINTER, STACK_POINTER]);
    (written, read) = match encoding.flow {
        Flow::Jump => (jumps, Vec::new()),
        Flow::IndirectJump => (jumps, target),
        Flow::Conditional => (jumps, vec![INSTRUCTION_POINTER, FLAGS]),
        Flow::Call => (calls.clone(), calls),
        Flow::IndirectCall => (calls.clone(), [calls, target].concat()),
        Flow::Return => (calls, vec![STACK_POINTER]),
        Flow::Next | Flow::Syscall | Flow::FarCall | Flow::FarReturn | Flow::FarJump => (written, read),
    };
    let mut shape = [0; 8];
    shape[0] = written.contains(&INSTRUCTION_POINTER).into();
    shape[2..4].iter_mut().zip(written).for_each(|(slot, register)| *slot = register);
    shape[4..].iter_mut().zip(read).for_each(|(slot, register)| *slot = register);
    shape
}

/// The registers that an instruction writes and reads.
fn registers(encoding: &Encoding) -> (Vec<u8>, Vec<u8>) {
    let Some(instruction) = decode(encoding) else { return Default::default() };
    let mut factory = InstructionInfoFactory::new();
    let used = factory.info(&instruction).used_registers();
    let number = |register: Register| match register.full_register() {
        Register::RSP => Some(STACK_POINTER),
        other => Some(other as u8)
            .filter(|&number| number > INSTRUCTION_POINTER && !other.is_segment_register() && !other.is_ip()),
    };
    let list = |other_access: [OpAccess; 2], uses_flags: bool| {
        let own = used
            .iter()
            .filter(|it| !other_access.contains(&it.access()))
            .filter_map(|it| number(it.register()));
        let mut list: Vec<u8> = own.chain(uses_flags.then_some(FLAGS)).collect();
        list.dedup();
        list
    };
    (
        list([OpAccess::Read, OpAccess::CondRead], instruction.rflags_modified() != 0),
        list([OpAccess::Write, OpAccess::CondWrite], instruction.rflags_read() != 0),
    )
}
