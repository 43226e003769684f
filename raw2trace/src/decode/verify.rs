//! Compares the paths of the two decoders.

use anyhow::bail;
use ptrec_raw::Address;

use super::body::Bodies;
use super::path::{DecodedPath, NoteKind, STALE_LIBIPT_RETURNS};
use crate::messages::warn;
use crate::source::{Batch, StreamOwner};

/// Fails on the first instruction that differs.
///
/// After a gap the decoders resume at different packets, so a batch is compared up to its first decode failure.
pub fn compare(
    fast: &DecodedPath,
    libipt: &DecodedPath,
    bodies: &Bodies,
    owner: StreamOwner,
    batch: &Batch,
) -> anyhow::Result<()> {
    if fast.passes == libipt.passes
        && fast.runs.edges == libipt.runs.edges
        && fast.runs.ends == libipt.runs.ends
        && fast.blocks == libipt.blocks
    {
        return Ok(());
    }
    let mut ours = instructions(fast, bodies);
    let mut theirs = instructions(libipt, bodies);
    for number in 0u64.. {
        match (ours.next(), theirs.next()) {
            (None, None) => break,
            (one, other) if one == other => {}
            // Each gives up on a block at a different instruction of it.
            (None, _) | (_, None) if failure(fast).is_some() && failure(libipt).is_some() => break,
            (_, None) if libipt.has_stale_libipt_returns => {
                static WARNING: std::sync::Once = std::sync::Once::new();
                WARNING.call_once(|| {
                    warn(format_args!("part of the trace is not verified: {STALE_LIBIPT_RETURNS}"))
                });
                break;
            }
            (one, other) => bail!(
                "the decoders differ in the stream of {}, {number} instructions after offset {}: \
                 the fast one has {}, and libipt has {}; please report this, and convert with --decoder libipt",
                owner,
                batch.offset,
                describe(one),
                describe(other),
            ),
        }
    }
    Ok(())
}

/// How many passes precede the first gap that the decoder, and not the recording, is the cause of.
fn failure(path: &DecodedPath) -> Option<usize> {
    use ptrec_trace::GapCause::{CutShort, Overflow, UncountedLoop};
    path.notes.iter().find_map(|note| match &note.kind {
        NoteKind::Gap(gap) if !matches!(gap.gap.cause, Overflow | CutShort | UncountedLoop) => {
            Some(note.pass)
        }
        _ => None,
    })
}

/// Each instruction's address, and whether it is a taken branch.
fn instructions(path: &DecodedPath, bodies: &Bodies) -> impl Iterator<Item = (Address, bool)> {
    let passes = &path.passes[..failure(path).unwrap_or(path.passes.len())];
    passes.iter().flat_map(|run| path.runs.get(*run)).flat_map(|edge| {
        let block = &path.blocks[edge.block()];
        block
            .instructions(bodies)
            .map(|(address, it)| (address, edge.is_taken() && it.flow != ptrec_trace::Flow::Next))
    })
}

fn describe(instruction: Option<(Address, bool)>) -> String {
    match instruction {
        Some((address, taken)) => format!("{address}{}", if taken { " (taken)" } else { "" }),
        None => "no more".to_owned(),
    }
}
