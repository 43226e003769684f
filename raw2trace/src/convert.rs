//! Turns a source into a trace.

use std::io::Write;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use ptrec_trace::write::{ChunkDraft, EncodedChunk, Writer};

use crate::assemble::{Assembler, Totals};
use crate::decode::{Decoder, DecoderKind, Path};
use crate::pipeline::{self, Stages};
use crate::source::{Piece, Pieces, Source};

const CANNOT_WRITE: &str = "cannot write the trace";

/// How to convert.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub jobs: usize,
    pub decoder: DecoderKind,
    pub verify: bool,
    pub ignore_failures: bool,
}

/// Writes the trace.
pub fn convert<W: Write + Send>(source: &Source, settings: Settings, output: W) -> Result<Totals> {
    let conversion = Conversion {
        source,
        settings,
        assembler: Mutex::new(Assembler::new(source, settings.ignore_failures)),
        writer: Mutex::new(Writer::new(output).context(CANNOT_WRITE)?),
        progress: ptrec_cli::progress_bar(
            "Converting",
            source.streams.iter().map(|stream| stream.weight).sum(),
        ),
    };
    let outcome = pipeline::run(&conversion, Pieces::new(source), settings.jobs);
    conversion.progress.finish_and_clear();
    outcome?;
    let Assembler { modules, code, threads, totals, .. } =
        conversion.assembler.into_inner().unwrap_or_else(PoisonError::into_inner);
    let mut writer = conversion.writer.into_inner().unwrap_or_else(PoisonError::into_inner);
    let pool =
        rayon::ThreadPoolBuilder::new().num_threads(settings.jobs.min(modules.len()).max(1)).build()?;
    let modules =
        pool.install(|| crate::modules::write(&mut writer, source, &modules, &code)).context(CANNOT_WRITE)?;
    writer
        .finish(source.info.clone(), threads, modules, &code)
        .and_then(|mut output| output.flush())
        .context(CANNOT_WRITE)?;
    Ok(totals)
}

struct Conversion<'s, W> {
    source: &'s Source,
    settings: Settings,
    assembler: Mutex<Assembler<'s>>,
    writer: Mutex<Writer<W>>,
    progress: ProgressBar,
}

impl<'s, W: Write + Send> Stages for Conversion<'s, W> {
    type Worker = Decoder<'s>;
    type Input = Piece;
    type Decoded = (Piece, Path);
    type Assembled = ChunkDraft;
    type Encoded = EncodedChunk;

    fn worker(&self) -> Decoder<'s> {
        Decoder::new(self.source)
    }

    fn decode(&self, decoder: &mut Decoder<'s>, piece: Piece) -> Result<(Piece, Path)> {
        let path = decoder.decode(&piece, self.settings.decoder, self.settings.verify)?;
        self.progress.inc(piece.weight);
        Ok((Piece { bytes: Vec::new(), anchored: Vec::new(), ..piece }, path))
    }

    fn assemble(&self, (piece, path): (Piece, Path)) -> Result<ChunkDraft> {
        self.assembler.lock().unwrap_or_else(PoisonError::into_inner).assemble(piece, path)
    }

    fn encode(&self, draft: ChunkDraft) -> Result<EncodedChunk> {
        draft.encode().context(CANNOT_WRITE)
    }

    fn write(&self, chunk: EncodedChunk) -> Result<()> {
        self.writer.lock().unwrap_or_else(PoisonError::into_inner).append(chunk).context(CANNOT_WRITE)
    }
}
