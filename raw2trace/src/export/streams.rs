//! Streams as other decoders need them: one for each thread, and against code that does not change.

use anyhow::{Result, bail};
use ptrec_raw::{EventKind, Generation, Pid, SpaceId, Tid};

use crate::source::{Batch, PacketStream, StreamOwner};

/// The thread of each stream. `purpose` is the option that needs them, for the message if there are none.
pub fn thread_ids(streams: &[PacketStream], purpose: &str) -> Result<Vec<(Pid, Tid)>> {
    let ids = streams.iter().map(|stream| match stream.owner {
        StreamOwner::Thread(pid, tid) => Ok((pid, tid)),
        StreamOwner::Cpu(_) => {
            bail!("{purpose} needs a stream for each thread, and this recording has one for each CPU")
        }
    });
    ids.collect()
}

/// A batch's packets, cut where the generation changes.
pub fn split_by_generation(batch: &Batch) -> Vec<((SpaceId, Generation), &[u8])> {
    let mut parts = Vec::new();
    let mut current = batch.generation;
    let mut start = 0;
    for event in &batch.anchored {
        if let (EventKind::Generation { space, generation }, Some(anchor)) = (&event.kind, event.anchor) {
            let end = (anchor.0.saturating_sub(batch.offset.0) as usize).clamp(start, batch.length);
            parts.push((current, &batch.bytes[start..end]));
            current = (*space, *generation);
            start = end;
        }
    }
    parts.push((current, &batch.bytes[start..batch.length]));
    parts.retain(|(_, bytes)| !bytes.is_empty());
    parts
}
