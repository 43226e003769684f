//! `threads/N.mem`, the file of a thread's [`AddressPiece`]s.
//!
//! Each piece is one frame. Its spans stand uncompressed at the start of the frame's body, in a zstd frame of the kind
//! that decoders skip. So a converter can share the pieces out among its workers without decompressing any, and the
//! snapshot ring can hold pieces compressed and still move their spans.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, Take, Write};
use std::path::PathBuf;
use std::sync::Arc;

use ptrec_files::PrivateFolder;

use crate::Result;
use crate::addresses::{AddressPiece, MOST_WORDS_IN_PIECE, Span};
use crate::error::AtPath;
use crate::frame::{self, Frame, Frames, Next};
use crate::limits::SKIPPABLE_FRAME;
use crate::stored::{Stored, store_all, v1};

/// A level of zstd's at which compressing takes little longer than copying.
pub const FASTEST_LEVEL: i32 = -1000;

/// An [`AddressPiece`] whose body is compressed.
#[derive(Clone, Debug)]
pub struct StoredPiece {
    /// Whose its words are.
    pub spans: Vec<Span>,
    body: Frame,
}

impl StoredPiece {
    /// Compresses a piece at this level of zstd's. Any thread may do it.
    pub fn pack(piece: &AddressPiece, level: i32) -> io::Result<Self> {
        let mut body = frame::compress(&piece.body, level)?;
        // It has room for the uncompressed body, and the snapshot ring keeps it for long.
        body.shrink_to_fit();
        Ok(Self { spans: piece.spans.clone(), body: Frame { body, content_length: piece.body.len() } })
    }

    /// Roughly its size in the file.
    pub fn stored_length(&self) -> u64 {
        self.body.body.len() as u64
    }

    /// How many words its spans have.
    pub fn word_count(&self) -> u64 {
        self.spans.iter().map(|span| u64::from(span.words)).sum()
    }

    /// The piece, or `None` if it is damaged. An error means that memory ran out.
    pub fn unpack(&self) -> io::Result<Option<AddressPiece>> {
        Ok(self.body.content()?.map(|body| AddressPiece { spans: self.spans.clone(), body }))
    }

    /// The frame's header and the spans: all that comes before the compressed body.
    fn prefix(&self) -> io::Result<Vec<u8>> {
        let spans = postcard::to_stdvec(&store_all::<v1::Span>(&self.spans)).map_err(io::Error::other)?;
        let table =
            [[SKIPPABLE_FRAME, spans.len() as u32].map(u32::to_le_bytes).as_flattened(), &spans].concat();
        Ok([frame::header(&[&table, &self.body.body], self.body.content_length), table].concat())
    }

    fn parse(mut frame: Frame) -> Option<Self> {
        let (length, rest) = frame.body.strip_prefix(&SKIPPABLE_FRAME.to_le_bytes())?.split_first_chunk()?;
        let (table, compressed) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        let spans = postcard::from_bytes::<Vec<v1::Span>>(table).ok()?.load();
        frame.body.drain(..frame.body.len() - compressed.len());
        Some(Self { spans, body: frame }).filter(|piece| piece.word_count() <= MOST_WORDS_IN_PIECE)
    }
}

/// Writes one thread's pieces. Like a [`StreamWriter`](crate::StreamWriter), it opens its file anew for each.
#[derive(Clone)]
pub struct AddressWriter {
    pub(crate) folder: Arc<PrivateFolder>,
    pub(crate) name: String,
}

impl AddressWriter {
    /// Appends the next piece, and gives the bytes that it took.
    pub fn append(&self, piece: &StoredPiece) -> Result<u64> {
        let file = self.folder.append(&self.name)?;
        let write = |prefix: Vec<u8>| {
            write_all(&file, &mut [IoSlice::new(&prefix), IoSlice::new(&piece.body.body)])?;
            Ok(prefix.len() as u64 + piece.stored_length())
        };
        piece.prefix().and_then(write).at(&self.folder.path(&self.name))
    }
}

/// Writes the parts without joining them first, since a body may have megabytes.
fn write_all(mut file: &File, mut parts: &mut [IoSlice]) -> io::Result<()> {
    while !parts.is_empty() {
        match file.write_vectored(parts) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(written) => IoSlice::advance_slices(&mut parts, written),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// One thread's pieces, read in order. Damaged ones are left out: the spans of the others show what is missing.
pub struct AddressFile {
    pub(crate) path: PathBuf,
    pub(crate) frames: Option<Frames<Take<File>>>,
}

impl Iterator for AddressFile {
    type Item = Result<StoredPiece>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let piece = match self.frames.as_mut()?.next().at(&self.path).transpose()? {
                Ok(Next::Frame(frame)) => StoredPiece::parse(frame),
                Ok(Next::Damage) => None,
                Err(error) => return Some(Err(error)),
            };
            if let Some(piece) = piece {
                return Some(Ok(piece));
            }
        }
    }
}
