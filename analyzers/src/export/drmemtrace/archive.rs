//! A zip file that reports a failed write once.
//!
//! A `ZipWriter` that is dropped unfinished tries to finish, and prints the error itself if that fails. On a full
//! disk every thread's writer would. So the writer never sees an error: the file keeps the first one aside, drops
//! what follows, and the archive returns it.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{self, Receiver, Sender};

use anyhow::Result;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

pub struct Archive {
    zip: ZipWriter<BufWriter<QuietFile>>,
    errors: Receiver<io::Error>,
}

impl Archive {
    /// The file must be empty.
    pub fn new(file: File) -> Self {
        let (sender, errors) = mpsc::channel();
        let file = QuietFile { file, position: 0, length: 0, errors: Some(sender) };
        Self { zip: ZipWriter::new(BufWriter::new(file)), errors }
    }

    pub fn begin_member(&mut self, name: &str) -> Result<()> {
        let options = SimpleFileOptions::default()
            .compression_method(CompressionMethod::Deflated)
            .compression_level(Some(1));
        self.zip.start_file(name, options)?;
        check(&self.errors)
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.zip.write_all(bytes)?;
        check(&self.errors)
    }

    pub fn finish(self) -> Result<()> {
        self.zip.finish()?.flush()?;
        check(&self.errors)
    }
}

fn check(errors: &Receiver<io::Error>) -> Result<()> {
    errors.try_recv().map_or(Ok(()), |error| Err(error.into()))
}

struct QuietFile {
    file: File,
    position: u64,
    length: u64,
    /// `None` after the first error.
    errors: Option<Sender<io::Error>>,
}

impl Write for QuietFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Some(errors) = &self.errors
            && let Err(error) = self.file.write_all_at(bytes, self.position)
        {
            // The receiver is gone if the archive is being dropped.
            errors.send(error).ok();
            self.errors = None;
        }
        self.position += bytes.len() as u64;
        self.length = self.length.max(self.position);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for QuietFile {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = match to {
            SeekFrom::Start(position) => position,
            SeekFrom::Current(distance) => self.position.saturating_add_signed(distance),
            SeekFrom::End(distance) => self.length.saturating_add_signed(distance),
        };
        Ok(self.position)
    }
}
