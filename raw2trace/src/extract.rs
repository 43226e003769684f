//! `--extract`: writes streams and code as plain files, for other PT decoders.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use ptrec_cli::replace_folder;
use ptrec_raw::{EventKind, Generation, Pid, PrivateFolder, SpaceId, Tid};

use crate::source::{Owner, Piece, Pieces, Source};

/// Writes `<tid>.pt` and `<address>.img` into `folder`, or into one subfolder a generation if there are several.
pub fn extract(source: &Source, folder: &Path, pid: Option<Pid>) -> Result<()> {
    let ids = thread_ids(source, "--extract")?;
    let pids: BTreeSet<Pid> = ids.iter().map(|(pid, _)| *pid).collect();
    if let Some(pid) = pid.filter(|pid| !pids.contains(pid)) {
        let pids: Vec<String> = pids.iter().take(20).map(Pid::to_string).collect();
        bail!("the recording has no process {pid}; choose one of {}", pids.join(", "));
    }
    let is_free = fs::read_dir(folder).map_or(!folder.exists(), |mut entries| entries.next().is_none());
    ensure!(is_free, "{} is in the way; name a new or empty folder", folder.display());
    PrivateFolder::make(folder)?;
    replace_folder(folder, |_| false, |new| fill(new, source, &ids, pid))
}

fn fill(folder: &Path, source: &Source, ids: &[(Pid, Tid)], pid: Option<Pid>) -> Result<()> {
    let pieces = || {
        let is_chosen = |piece: &Piece| pid.is_none_or(|pid| ids[piece.stream].0 == pid);
        Pieces::by_stream(source).filter(move |piece| piece.as_ref().map_or(true, is_chosen))
    };

    let (mut generations, mut threads) = (BTreeSet::new(), BTreeSet::new());
    for piece in pieces() {
        let piece = piece?;
        for (generation, _) in parts(&piece) {
            generations.insert(generation);
            threads.insert((generation, ids[piece.stream].1, piece.stream));
        }
    }
    let subfolder = |(space, generation): (SpaceId, Generation)| match generations.len() {
        1 => folder.to_owned(),
        _ => folder.join(format!("space{space}-view{generation}")),
    };
    for &(space, generation) in &generations {
        let (mut start, mut end) = (0, None);
        for stretch in source
            .memory
            .stretches(space, generation)
            .chain(source.memory.stretches(SpaceId::KERNEL, Generation(0)))
        {
            if end != Some(stretch.address) {
                start = stretch.address.0;
            }
            end = Some(stretch.address.plus(stretch.bytes.len() as u64));
            append(&subfolder((space, generation)), &format!("{start:x}.img"), stretch.bytes)?;
        }
    }
    for piece in pieces() {
        let piece = piece?;
        let tid = ids[piece.stream].1;
        for (generation, bytes) in parts(&piece) {
            let name = match threads
                .range((generation, tid, Default::default())..(generation, tid, piece.stream))
                .count()
            {
                0 => format!("{tid}.pt"),
                earlier => format!("{tid}-{}.pt", earlier + 1),
            };
            append(&subfolder(generation), &name, bytes)?;
        }
    }
    Ok(())
}

/// The thread of each stream.
pub fn thread_ids(source: &Source, purpose: &str) -> Result<Vec<(Pid, Tid)>> {
    let ids = source.streams.iter().map(|stream| match stream.owner {
        Owner::Thread(pid, tid) => Ok((pid, tid)),
        Owner::Cpu(_) => {
            bail!("{purpose} needs a stream for each thread, and this recording has one for each CPU")
        }
    });
    ids.collect()
}

/// A piece's packets, cut where the generation changes.
pub fn parts(piece: &Piece) -> Vec<((SpaceId, Generation), &[u8])> {
    let (mut parts, mut current, mut start) = (Vec::new(), piece.generation, 0);
    for event in &piece.anchored {
        if let (EventKind::Generation { space, generation }, Some(anchor)) = (&event.kind, event.anchor) {
            let end = (anchor.0.saturating_sub(piece.offset.0) as usize).clamp(start, piece.length);
            parts.push((current, &piece.bytes[start..end]));
            (current, start) = ((*space, *generation), end);
        }
    }
    parts.push((current, &piece.bytes[start..piece.length]));
    parts.retain(|(_, bytes)| !bytes.is_empty());
    parts
}

fn append(folder: &Path, name: &str, bytes: &[u8]) -> Result<()> {
    let mut file = PrivateFolder::make(folder)?.append(name)?;
    file.write_all(bytes).with_context(|| folder.join(name).display().to_string())
}
