//! Works out how a trace was made, where no optional section says.
//!
//! A trace without those sections has only an engine's name and facts for people. This is the one module that reads
//! meaning into them. The strings here are those in existing files, so they must not follow a change in the recorder.

use ptrec_raw::loss::Evidence;

use super::endings::Endings;
use crate::{MarkerKind, Part, Result, Setup, Trace};

const SOFTWARE_ENGINES: [&str; 2] = ["soft", "step"];
const HARDWARE_ENGINES: [&str; 2] = ["pt", "vm"];

pub(super) fn setup(trace: &Trace, endings: &Endings) -> Result<Setup> {
    let info = trace.info();
    let fact = |name| info.facts.iter().find(|(key, _)| key == name).map(|(_, value)| value.clone());
    let is_software = SOFTWARE_ENGINES.contains(&info.engine.as_str());
    // Any other name is that of an import, or of a recording without control flow.
    let is_ours = is_software || HARDWARE_ENGINES.contains(&info.engine.as_str());
    let has_user_code = trace.chunks().iter().any(|chunk| chunk.instructions > chunk.kernel_instructions);
    let has_kernel_code = trace.chunks().iter().any(|chunk| chunk.kernel_instructions > 0);
    let lacks_kernel_code = is_software || fact("no-kernel-code").is_some();

    let mut has_snapshots = false;
    let mut is_filtered = false;
    for chunk in trace.chunks() {
        for marker in trace.markers(chunk)? {
            has_snapshots |= matches!(marker.kind, MarkerKind::Snapshot(_));
            is_filtered |= marker.kind == MarkerKind::Filtered;
        }
    }
    let is_attached = is_ours && info.command.is_empty();
    let mut parts = Vec::from_iter(is_attached.then_some(Part::Attached));
    if has_snapshots {
        parts.push(Part::Snapshots);
    } else if is_filtered {
        parts.push(Part::Filtered);
    } else if is_ours && has_user_code && !is_attached && !begins_at_entry_point(trace)? {
        parts.push(Part::BeginsLate);
    }
    if (endings.on_purpose && is_ours && !is_attached) || endings.at_size_limit {
        parts.push(Part::EndsEarly);
    }
    Ok(Setup {
        is_derived: true,
        parts,
        cpuid: fact("cpuid"),
        repeatable: fact("repeatable").is_some(),
        emulated: info.engine == "vm" || fact("emulated").is_some(),
        user_code: (is_software || has_user_code).then_some(true),
        kernel_code: (has_kernel_code || lacks_kernel_code).then_some(has_kernel_code),
        syscalls: lacks_kernel_code.then(Vec::new),
        environment: None,
    })
}

/// How far the rules about loss apply to a trace that does not say.
pub(crate) fn evidence(trace: &Trace) -> Result<Evidence> {
    let engine = trace.info().engine.as_str();
    Ok(if SOFTWARE_ENGINES.contains(&engine) {
        Evidence::Order
    } else if !HARDWARE_ENGINES.contains(&engine) {
        Evidence::Unsupervised
    } else if begins_at_entry_point(trace)? {
        // A recording of whole CPUs would begin in whatever was running. So a supervisor launched this program.
        Evidence::Syscalls
    } else {
        Evidence::Threads
    })
}

/// Whether the first thread's first user instruction is where its program or loader begins.
fn begins_at_entry_point(trace: &Trace) -> Result<bool> {
    let chunks = trace.threads().first().map_or(&[][..], |thread| trace.chunks_of(thread.id));
    let Some(info) = chunks.iter().find(|chunk| chunk.instructions > chunk.kernel_instructions) else {
        return Ok(false);
    };
    let chunk = trace.read(info)?;
    // Runs are in order of first use.
    let Some(run) = chunk.runs().iter().find(|run| !run.address.is_kernel()) else { return Ok(false) };
    let module = trace.module(trace.block(chunk.steps(run)[0].block)[0].module);
    let Some(id) = module.symbols else { return Ok(false) };
    let symbols = trace.symbols(id)?;
    Ok(symbols.link_address(module.offset_of(run.address)) == symbols.entry)
}
