//! ChampSim's trace: 64 bytes an instruction, for one thread.
//!
//! | Bytes | ChampSim's `input_instr` |
//! |---|---|
//! | 0-7 | `ip` |
//! | 8, 9 | `is_branch`, `branch_taken` |
//! | 10-11 | `destination_registers` |
//! | 12-15 | `source_registers` |
//! | 16-63 | the addresses of two stores and four loads, which stay 0 |

use std::io::Write;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use iced_x86::{InstructionInfoFactory, OpAccess, Register};
use ptrec_trace::{Encoding, Flow};

use crate::code::decode;
use crate::output::write_file;
use crate::parallel::Progress;
use crate::{Analyzer, Needs, Selection, Stretch, ThreadContext};

// ChampSim tells the kinds of branch apart by how they use these three.
const STACK_POINTER: u8 = 6;
const FLAGS: u8 = 25;
const INSTRUCTION_POINTER: u8 = 26;
/// Stands for the memory operand of an indirect branch that names no register.
const SOME_REGISTER: u8 = 1;

const BATCH_RECORDS: usize = 1 << 12;

/// Bytes 8 to 15 of a record. All but `branch_taken` depend only on the encoding.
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
    let progress = selection.filter.progress("Exporting", window.end - window.start);
    let walk = |out: &mut dyn Write| {
        let mut writer = Writer { shapes: &shapes, batch: Vec::new(), out, progress: &progress };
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
    progress: &'a Progress,
}

impl Writer<'_> {
    fn flush(&mut self) -> Result<()> {
        self.out.write_all(self.batch.as_flattened())?;
        self.progress.advance(self.batch.len() as u64);
        self.batch.clear();
        Ok(())
    }
}

impl Analyzer for Writer<'_> {
    fn instructions(&mut self, stretch: &Stretch, _: &ThreadContext) -> Result<()> {
        stretch.instructions().try_for_each(|retired| {
            let mut record = [0; 64];
            record[..8].copy_from_slice(&retired.instruction.address.0.to_le_bytes());
            record[8..16].copy_from_slice(&self.shapes[retired.instruction.encoding.index()]);
            record[9] = record[8] & u8::from(retired.taken);
            self.batch.push(record);
            if self.batch.len() < BATCH_RECORDS { Ok(()) } else { self.flush() }
        })
    }
}

fn shape(encoding: &Encoding) -> Shape {
    let (written, read) = registers(encoding);
    let others: Vec<u8> =
        read.iter().copied().filter(|it| ![STACK_POINTER, FLAGS].contains(it)).take(2).collect();
    let target = if others.is_empty() { vec![SOME_REGISTER] } else { others };
    let jumps = vec![INSTRUCTION_POINTER];
    let calls = vec![INSTRUCTION_POINTER, STACK_POINTER];
    // A branch must use exactly the registers by which ChampSim knows its kind.
    let (written, read) = match encoding.flow {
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
    for (slot, register) in shape[2..4].iter_mut().zip(written) {
        *slot = register;
    }
    for (slot, register) in shape[4..].iter_mut().zip(read) {
        *slot = register;
    }
    shape
}

/// The registers that an instruction writes and reads.
fn registers(encoding: &Encoding) -> (Vec<u8>, Vec<u8>) {
    let Some(instruction) = decode(encoding) else { return (Vec::new(), Vec::new()) };
    let mut factory = InstructionInfoFactory::new();
    let used = factory.info(&instruction).used_registers();
    // Any other register goes by iced's number, which for a full register lies above ChampSim's special ones.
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
