//! Gives a decoded path the address words that were recorded beside its packets.
//!
//! The words carry no mark of the instruction that they belong to: a period's instructions say how many they need, and
//! take them in order. One word too few would shift all later ones. So each PSB period's count is checked, and a
//! period whose words do not fit gets none. A chunk has all of its words or none, so the path is then cut into parts.
//!
//! | File | Job |
//! |---|---|
//! | `expand` | derives a batch's words from its pieces, and finds each period's |
//! | `needs` | counts the words that passes need |
//! | `fit` | compares the two, which gives stretches of passes with words and without |
//! | `buffers` | keeps the memory of words for later batches |

mod buffers;
mod expand;
mod fit;
mod needs;

use std::io;

pub use buffers::WordBuffers;
pub use fit::Miscount;
use fit::{Fit, Stretch};

use crate::decode::{Bodies, DecodedPath, PathSizes};
use crate::source::Batch;

/// What becomes one chunk.
#[derive(Default)]
pub struct PathPart {
    pub path: DecodedPath,
    pub sizes: PathSizes,
    pub addresses: Addresses,
}

impl PathPart {
    fn new(path: DecodedPath, addresses: Addresses) -> Self {
        Self { sizes: PathSizes::of(&path), path, addresses }
    }
}

/// The addresses of a path's memory accesses.
#[derive(Default)]
pub enum Addresses {
    /// The source has none, or the path has no instructions.
    #[default]
    None,
    /// Exactly the words that its passes need.
    Words(Vec<u64>),
    /// They are missing or damaged, or else they contradict the packets in this way.
    Lost(Option<Miscount>),
}

impl From<DecodedPath> for PathPart {
    fn from(path: DecodedPath) -> Self {
        Self::new(path, Addresses::None)
    }
}

/// Pairs a batch's path with its words. Unless some are lost, that makes one part. An error means that memory ran out.
pub fn attach(
    batch: &Batch,
    path: DecodedPath,
    bodies: &Bodies,
    buffers: &WordBuffers,
) -> io::Result<Vec<PathPart>> {
    if path.passes.is_empty() {
        return Ok(vec![path.into()]);
    }
    let mut words = buffers.take();
    let recorded = expand::expand(&batch.spans, &mut words)?;
    let stretches = fit::fit(batch, &path, bodies, &recorded);
    if let [Stretch { fit: Fit::Words(range), .. }] = stretches.as_slice() {
        words.truncate(range.end);
        words.drain(..range.start);
        return Ok(vec![PathPart::new(path, Addresses::Words(words))]);
    }
    let paths = path.split(stretches.iter().map(|stretch| stretch.end));
    let part = |(path, stretch): (DecodedPath, Stretch)| match stretch.fit {
        Fit::Words(range) => PathPart::new(path, Addresses::Words(words[range].to_vec())),
        Fit::Lost(miscount) => PathPart::new(path, Addresses::Lost(miscount)),
    };
    let parts = paths.into_iter().zip(stretches).map(part).collect();
    buffers.give_back(words);
    Ok(parts)
}
