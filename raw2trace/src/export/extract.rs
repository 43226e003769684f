//! `--extract`: writes streams and code as plain files, for other PT decoders.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use ptrec_cli::replace_folder;
use ptrec_files::PrivateFolder;
use ptrec_raw::{Generation, Pid, SpaceId, Tid};

use super::streams::{split_by_generation, thread_ids};
use crate::memory::Memory;
use crate::source::{Batch, Batches, PacketSource};

const MOST_LISTED_PIDS: usize = 20;

/// Writes `<tid>.pt` and `<address>.img` into `folder`. If the packets ran in several generations of the code, each
/// gets a subfolder, named `space<N>-view<GENERATION>`.
pub fn extract(source: &PacketSource, folder: &Path, pid: Option<Pid>) -> Result<()> {
    let ids = thread_ids(&source.streams, "--extract")?;
    let pids: BTreeSet<Pid> = ids.iter().map(|(pid, _)| *pid).collect();
    if let Some(pid) = pid.filter(|pid| !pids.contains(pid)) {
        let pids: Vec<String> = pids.iter().take(MOST_LISTED_PIDS).map(Pid::to_string).collect();
        bail!("the recording has no process {pid}; choose one of {}", pids.join(", "));
    }
    let is_free = fs::read_dir(folder).map_or(!folder.exists(), |mut entries| entries.next().is_none());
    ensure!(is_free, "{} is in the way; name a new or empty folder", folder.display());
    PrivateFolder::make(folder)?;
    replace_folder(folder, |_| false, |new| fill(new, source, &ids, pid))
}

fn fill(folder: &Path, source: &PacketSource, ids: &[(Pid, Tid)], pid: Option<Pid>) -> Result<()> {
    let batches = || {
        let is_chosen = |batch: &Batch| pid.is_none_or(|pid| ids[batch.stream].0 == pid);
        Batches::by_stream(source).filter(move |batch| batch.as_ref().map_or(true, is_chosen))
    };

    // A thread id may have been used twice, so each id has a list of streams.
    let mut generations = BTreeMap::<(SpaceId, Generation), BTreeMap<Tid, BTreeSet<usize>>>::new();
    for batch in batches() {
        let batch = batch?;
        for (generation, _) in split_by_generation(&batch) {
            generations
                .entry(generation)
                .or_default()
                .entry(ids[batch.stream].1)
                .or_default()
                .insert(batch.stream);
        }
    }
    let subfolder = |(space, generation): (SpaceId, Generation)| match generations.len() {
        1 => folder.to_owned(),
        _ => folder.join(format!("space{space}-view{generation}")),
    };
    for &(space, generation) in generations.keys() {
        write_code(&subfolder((space, generation)), &source.memory, space, generation)?;
    }
    for batch in batches() {
        let batch = batch?;
        let tid = ids[batch.stream].1;
        for (generation, bytes) in split_by_generation(&batch) {
            let streams = generations.get(&generation).and_then(|threads| threads.get(&tid));
            let name = match streams.map_or(0, |streams| streams.range(..batch.stream).count()) {
                0 => format!("{tid}.pt"),
                earlier => format!("{tid}-{}.pt", earlier + 1),
            };
            append(&subfolder(generation), &name, bytes)?;
        }
    }
    Ok(())
}

/// Writes one generation's code and the kernel's. Code at consecutive addresses goes into one file.
fn write_code(folder: &Path, memory: &Memory, space: SpaceId, generation: Generation) -> Result<()> {
    let mut file_start = 0;
    let mut file_end = None;
    let kernel = memory.code_ranges(SpaceId::KERNEL, Generation(0))?;
    for range in memory.code_ranges(space, generation)?.into_iter().chain(kernel) {
        if file_end != Some(range.address) {
            file_start = range.address.0;
        }
        file_end = Some(range.address.plus(range.bytes.len() as u64));
        append(folder, &format!("{file_start:x}.img"), range.bytes)?;
    }
    Ok(())
}

fn append(folder: &Path, name: &str, bytes: &[u8]) -> Result<()> {
    let mut file = PrivateFolder::make(folder)?.append(name)?;
    file.write_all(bytes).with_context(|| folder.join(name).display().to_string())
}
