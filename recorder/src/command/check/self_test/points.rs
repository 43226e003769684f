//! The behaviour of real PT units that the emulator only imitates. `docs/pt-engine.md` lists these points.

use std::ffi::OsString;

use anyhow::{Context, Result, bail, ensure};
use ptrec_cli::{counted, file_size, grouped};
use ptrec_raw::Header;
use ptrec_trace::{GapCause, Marker, MarkerKind, Trace};

use super::archive::{Archive, Producer};
use super::finding::{Finding, Verdict};
use super::programs::{self, Rounds};
use super::workspace::{Run, Workspace, fact, has_kernel_code};
use super::{agreement, packets};
use crate::command::resolve::NO_KERNEL_CODE;

/// Four times the longest distance that ptrec asks for. Each CPU counts its own bytes, so two may double it.
const LONGEST_PSB_DISTANCE: usize = 64 << 10;
/// In nanoseconds.
const MILLISECOND: u32 = 1_000_000;
/// The width of the column of the points' names.
const NAME_WIDTH: usize = 27;

/// The unit under test.
pub struct Unit<'a> {
    pub workspace: &'a Workspace,
    /// The arguments of ptrec that select it.
    pub arguments: &'a [OsString],
    /// Of a recording that was made as the user asked.
    pub header: &'a Header,
    pub producer: Producer,
    /// The CPUs on which a program may run.
    pub cpus: Vec<u32>,
}

/// Tries a point. It gets the point's name, which it gives to its program.
type Trial = fn(&Unit, &'static str, &mut Archive) -> Result<Finding>;

pub fn try_all(unit: &Unit, archive: &mut Archive) {
    let points: [(&str, Trial); 5] = [
        ("resumes-on-cpu-0", resumes_on_cpu_0),
        ("resumes-on-another-cpu", resumes_on_another_cpu),
        ("kernel-return-compression", kernel_code_decodes),
        ("psbs-across-cpus", psbs_stay_frequent),
        ("verify-fine-timing", long_run_verifies),
    ];
    for (name, trial) in points {
        let finding = match unit.producer {
            Producer::Software => {
                Finding::not_tried(format!("the {} engine uses no PT unit", unit.header.engine))
            }
            Producer::Hardware | Producer::Emulator => {
                trial(unit, name, archive).unwrap_or_else(Finding::failed)
            }
        };
        finding.print(name, NAME_WIDTH);
        archive.add_verdict(name, finding.verdict);
    }
}

/// The CPUs that this process may use.
pub fn our_cpus() -> Result<Vec<u32>> {
    let status = crate::linux::procfs::Status::ours()?;
    let list =
        status.words("Cpus_allowed_list").next().context("Linux does not say which CPUs we may use")?;
    let cpus = ptrec_cli::parse_cpus(list).map_err(anyhow::Error::msg)?;
    Ok(cpus.into_iter().collect())
}

impl Unit<'_> {
    fn with(&self, options: &[&str]) -> Vec<OsString> {
        self.arguments.iter().cloned().chain(options.iter().map(OsString::from)).collect()
    }

    /// Records the user code of a program, judges the recording, and puts its packets into the archive.
    fn try_rounds(
        &self,
        name: &'static str,
        rounds: Rounds,
        options: &[&str],
        archive: &mut Archive,
        judge: impl FnOnce(&Run) -> Result<Finding>,
    ) -> Result<Finding> {
        let program = self.workspace.install(name, rounds.executable())?;
        let run = program.record("tested", &self.with(&[&["--no-kernel"], options].concat()))?;
        let finding = judge(&run).unwrap_or_else(Finding::failed);
        if finding.verdict != Verdict::NotTried {
            archive.add_run(&run, finding.verdict, None);
        }
        Ok(finding)
    }
}

fn resumes_on_cpu_0(unit: &Unit, name: &'static str, archive: &mut Archive) -> Result<Finding> {
    if !unit.cpus.contains(&0) {
        return Ok(Finding::not_tried("CPU 0 is not among those that we may use"));
    }
    resumes_after_loss(unit, name, archive, 0)
}

fn resumes_on_another_cpu(unit: &Unit, name: &'static str, archive: &mut Archive) -> Result<Finding> {
    match unit.cpus.iter().find(|&&cpu| cpu != 0) {
        Some(&cpu) => resumes_after_loss(unit, name, archive, cpu),
        None => Ok(Finding::not_tried("there is only CPU 0 to run on")),
    }
}

/// Whether tracing goes on after the ring was full.
///
/// Each round writes fifty times what the ring holds, and each pause lets the recorder start the unit again.
fn resumes_after_loss(unit: &Unit, name: &'static str, archive: &mut Archive, cpu: u32) -> Result<Finding> {
    let rounds = Rounds { count: 6, turns: 100_000, pause_nanos: 50 * MILLISECOND, cpus: [cpu; 2] };
    unit.try_rounds(name, rounds, &["--buffer-size=8K"], archive, |run| {
        let trace = run.convert(&[])?;
        let instructions = checked_count(&trace, rounds)?;
        let markers = markers(&trace)?;
        let is_loss = |marker: &&Marker| matches!(&marker.kind, MarkerKind::Gap(gap) if gap.cause == GapCause::BufferFull);
        let Some(first_loss) = markers.iter().find(is_loss) else {
            return Ok(Finding::not_tried("the recorder kept up with a ring of 8 KiB, so nothing was lost"));
        };
        let afterwards = instructions - first_loss.position;
        ensure!(afterwards > 0, "nothing was traced after the ring was first full");
        let last_cpu = cpus_in(&markers).last();
        ensure!(last_cpu == Some(cpu), "the trace does not show the program on CPU {cpu}");
        let gaps = counted(markers.iter().filter(is_loss).count() as u64, "gap");
        Ok(Finding::passed(format!("{} instructions follow the first of {gaps}", grouped(afterwards))))
    })
}

/// Whether kernel code decodes with and without return compression.
///
/// These recordings stay out of the archive, since their packets hold the kernel's addresses.
fn kernel_code_decodes(unit: &Unit, name: &'static str, _: &mut Archive) -> Result<Finding> {
    if !has_kernel_code(unit.header) {
        return Ok(Finding::not_tried(fact(unit.header, NO_KERNEL_CODE).unwrap_or_default()));
    }
    let program = unit.workspace.install(name, programs::syscalls())?;
    let expected = agreement::under_step(&program)?;
    let decode = |compresses: bool| {
        let option = format!("--return-compression={compresses}");
        let decoded = || {
            let run = program.record(&compresses.to_string(), &unit.with(&["--kernel", &option]))?;
            agreement::compare(&run, &expected)?;
            let trace = run.trace()?;
            if let Some(cause) = gap_causes(&markers(&trace)?).next() {
                bail!("the trace has a gap: {cause}");
            }
            let instructions: u64 = trace.chunks().iter().map(|chunk| chunk.kernel_instructions).sum();
            ensure!(instructions > 0, "the trace has no kernel code");
            Ok(grouped(instructions))
        };
        decoded().with_context(|| format!("with {option}"))
    };
    let without = decode(false)?;
    let with = decode(true)?;
    Ok(Finding::passed(format!("{with} kernel instructions decode with it, and {without} without")))
}

/// Whether PSBs keep coming when a thread moves between CPUs, which decoding in parallel and snapshots need.
///
/// A round writes far less than lies between two PSBs, so a unit that counts anew after each move writes none.
fn psbs_stay_frequent(unit: &Unit, name: &'static str, archive: &mut Archive) -> Result<Finding> {
    let Some(&cpus) = unit.cpus.first_chunk() else {
        return Ok(Finding::not_tried("there is only one CPU to run on"));
    };
    let rounds = Rounds { count: 200, turns: 400, pause_nanos: MILLISECOND, cpus };
    unit.try_rounds(name, rounds, &[], archive, |run| {
        let parts = packets::between_losses(&run.recording()?)?;
        let longest = parts.iter().map(|part| packets::longest_without_psb(part)).max().unwrap_or(0);
        let distance = file_size(longest as u64);
        ensure!(longest <= LONGEST_PSB_DISTANCE, "{distance} of packets have no PSB");
        let trace = run.convert(&[])?;
        checked_count(&trace, rounds)?;
        let moves = cpus_in(&markers(&trace)?).count().saturating_sub(1);
        ensure!(moves >= rounds.count as usize / 2, "the trace shows only {moves} of {} moves", rounds.count);
        if parts.iter().all(|part| part.len() <= 2 * LONGEST_PSB_DISTANCE) {
            return Ok(Finding::not_tried("too many packets were lost to tell; raise `ulimit -l`"));
        }
        Ok(Finding::passed(format!("at most {distance} lie between PSBs, over {moves} moves")))
    })
}

/// Whether our decoder and libipt agree on a long run with cycle packets.
fn long_run_verifies(unit: &Unit, name: &'static str, archive: &mut Archive) -> Result<Finding> {
    if !cfg!(feature = "libipt") {
        return Ok(Finding::not_tried("ptrec was built without libipt"));
    }
    // The emulator is far slower than hardware.
    let count = if unit.producer == Producer::Hardware { 1000 } else { 50 };
    let cpu = *unit.cpus.last().context("there is no CPU to run on")?;
    let rounds = Rounds { count, turns: 10_000, pause_nanos: MILLISECOND, cpus: [cpu; 2] };
    unit.try_rounds(name, rounds, &["--timing=fine"], archive, |run| {
        let counts: serde_json::Value =
            serde_json::from_str(&run.raw2trace(&["--packets", "--format=json"])?)?;
        let instructions = checked_count(&run.convert(&["--verify"])?, rounds)?;
        ensure!(instructions > 0, "the trace is empty");
        match counts["packets"]["cyc"].as_u64().context("raw2trace did not count cycle packets")? {
            0 => Ok(Finding::not_tried("this CPU writes no cycle packets")),
            cycles => Ok(Finding::passed(format!(
                "libipt agrees on {} instructions, with {}",
                grouped(instructions),
                counted(cycles, "cycle packet")
            ))),
        }
    })
}

/// The trace's instructions. They must be as many as the program runs, or fewer where packets were lost.
fn checked_count(trace: &Trace, rounds: Rounds) -> Result<u64> {
    let found: u64 = trace.chunks().iter().map(|chunk| chunk.instructions).sum();
    let expected = rounds.instructions();
    let markers = markers(trace)?;
    if let Some(cause) =
        gap_causes(&markers).find(|it| !matches!(it, GapCause::BufferFull | GapCause::Overflow))
    {
        bail!("the trace has a gap: {cause}");
    }
    let has_losses = gap_causes(&markers).next().is_some();
    ensure!(
        found == expected || (has_losses && found < expected),
        "the trace has {} instructions, and the program runs {}",
        grouped(found),
        grouped(expected)
    );
    Ok(found)
}

fn markers(trace: &Trace) -> Result<Vec<Marker>> {
    let mut markers = Vec::new();
    for chunk in trace.chunks() {
        markers.extend(trace.markers(chunk)?);
    }
    Ok(markers)
}

fn gap_causes(markers: &[Marker]) -> impl Iterator<Item = &GapCause> {
    markers
        .iter()
        .filter_map(|marker| if let MarkerKind::Gap(gap) = &marker.kind { Some(&gap.cause) } else { None })
}

/// The CPUs that the thread ran on, one for each move.
fn cpus_in(markers: &[Marker]) -> impl Iterator<Item = u32> {
    markers.iter().filter_map(|marker| if let MarkerKind::Cpu(cpu) = marker.kind { Some(cpu) } else { None })
}
