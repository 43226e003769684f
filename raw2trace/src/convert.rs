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
    loop {
        let drafts = conversion.assembler.lock().unwrap_or_else(PoisonError::into_inner).finish_some()?;
        if drafts.is_empty() {
            break;
        }
        conversion.write(conversion.encode(drafts)?)?;
    }
    let Assembler { modules, code, threads, totals, .. } =
        conversion.assembler.into_inner().unwrap_or_else(PoisonError::into_inner);
    let mut writer = conversion.writer.into_inner().unwrap_or_else(PoisonError::into_inner);
    ptrec_cli::start_thread_pool(Some(settings.jobs.min(modules.len())));
    let modules = crate::modules::write(&mut writer, source, &modules, &code).context(CANNOT_WRITE)?;
    writer.add_evidence(source.evidence).context(CANNOT_WRITE)?;
    if let Some(settings) = &source.settings {
        writer.add_settings(settings).context(CANNOT_WRITE)?;
    }
    let mut info = source.info.clone();
    info.facts.extend(
        totals.describe_guests().zip(1..).map(|(text, number)| (format!("guest-cpu-{number}"), text)),
    );
    writer
        .finish(info, threads, modules, &code)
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
    type Assembled = Vec<ChunkDraft>;
    type Encoded = Vec<EncodedChunk>;

    fn worker(&self) -> Decoder<'s> {
        Decoder::new(self.source)
    }

    fn decode(&self, decoder: &mut Decoder<'s>, piece: Piece) -> Result<(Piece, Path)> {
        let path = decoder.decode(&piece, self.settings.decoder, self.settings.verify)?;
        self.progress.inc(piece.weight);
        Ok((Piece { bytes: Vec::new(), anchored: Vec::new(), ..piece }, path))
    }

    fn assemble(&self, (piece, path): (Piece, Path)) -> Result<Vec<ChunkDraft>> {
        self.assembler.lock().unwrap_or_else(PoisonError::into_inner).assemble(piece, path)
    }

    fn encode(&self, drafts: Vec<ChunkDraft>) -> Result<Vec<EncodedChunk>> {
        drafts.into_iter().map(|draft| draft.encode().context(CANNOT_WRITE)).collect()
    }

    fn write(&self, chunks: Vec<EncodedChunk>) -> Result<()> {
        let mut writer = self.writer.lock().unwrap_or_else(PoisonError::into_inner);
        chunks.into_iter().try_for_each(|chunk| writer.append(chunk)).context(CANNOT_WRITE)
    }
}
