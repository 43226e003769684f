//! Finds a trace's file, and reads what frames its sections: the header, the footer and the directory.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::error::{Parsed, require};
use crate::section::{END_MAGIC, FOOTER_LENGTH, FORMAT_VERSION, HEADER_LENGTH, Kind, MAGIC, Offset, Section};
use crate::stored::Directory;
use crate::{Error, Result, TRACE_FILE};

/// The file that a user means by `path`, which is either that file or a recording's folder.
pub(crate) fn locate(path: &Path) -> Result<PathBuf> {
    let failed = |cause: io::Error| Error::Io { path: path.to_owned(), cause };
    if path.metadata().map_err(failed)?.is_file() {
        return Ok(path.to_owned());
    }
    let inside = path.join(TRACE_FILE);
    match inside.symlink_metadata() {
        // The folder may be a stranger's, whose link could lead to any file of ours.
        Ok(about) if about.is_symlink() => Err(Error::Link(inside)),
        Ok(about) if about.is_file() => Ok(inside),
        Err(error) if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Err(failed(error))
        }
        _ if ptrec_raw::try_is_recording(path).map_err(failed)? => Err(Error::NotConverted(path.to_owned())),
        _ => Err(Error::NotATrace(path.to_owned())),
    }
}

/// Checks that we can read this version and every section that is not optional, and gives the directory.
pub(crate) fn read_directory(path: &Path, file: &[u8]) -> Result<Directory> {
    let path = path.to_owned();
    // A file that ends inside the magic is truncated, and not of some other kind.
    if !file.starts_with(&MAGIC[..file.len().min(MAGIC.len())]) {
        return Err(Error::NotATrace(path));
    }
    let Some((&[.., a, b, c, d], rest)) = file.split_first_chunk::<HEADER_LENGTH>() else {
        return Err(Error::Truncated(path));
    };
    match u32::from_le_bytes([a, b, c, d]) {
        1..=FORMAT_VERSION => {}
        0 => return Err(Error::Damaged { path, what: "its version is 0" }),
        version => return Err(Error::NewerFormat { path, version }),
    }
    let Some(offset) = rest.strip_suffix(END_MAGIC).and_then(|rest| rest.last_chunk()) else {
        return Err(Error::Truncated(path));
    };
    let offset = Offset(u64::from_le_bytes(*offset));
    let directory = parse_directory(file, offset).map_err(|error| error.in_file(&path))?;
    let is_needed_and_unknown =
        |kind: Kind| !kind.is_optional() && ![Kind::INDEX, Kind::CODE].contains(&kind);
    match directory.iter().find(|(kind, _)| is_needed_and_unknown(*kind)) {
        Some((kind, _)) => Err(Error::NewerSection { path, kind: kind.0 }),
        None => Ok(directory),
    }
}

fn parse_directory(file: &[u8], offset: Offset) -> Parsed<Directory> {
    let section = Section::at(file, offset)?;
    require(section.end.0 == (file.len() - FOOTER_LENGTH) as u64, "its directory is not at its end")?;
    let directory = section.value::<Directory>(Kind::DIRECTORY)?;
    require(directory.is_sorted_by(|(_, a), (_, b)| a.0 < b.0), "its directory is out of order")?;
    Ok(directory)
}
