//! Uses every public name of version 0.1.0 as another crate would, so that a change which breaks one fails to compile.
//!
//! Nothing here runs. Add to this file for a new release, and never change what it has.
#![allow(dead_code)]
#![deny(deprecated)]

use std::fmt::Debug;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use ptrec_region::{Error, Recording, record};

fn recording(
    folder: PathBuf,
    value: Rc<str>,
) -> Result<impl Debug + Send + Sync + UnwindSafe + RefUnwindSafe, Error> {
    let _: ((), Recording) = record::<()>("out", || {})?;
    // The region may give away what it has captured, and need not be `Send`.
    let (_, recording): (Rc<str>, Recording) = record(folder, move || value)?;
    let _: (&Path, bool, &str) = (recording.folder(), recording.is_complete(), recording.summary());
    Ok(recording)
}

fn errors(cause: std::io::Error) -> [impl std::error::Error + Send + Sync + 'static; 2] {
    [Error::NoCommand(cause), Error::NotStarted(String::new())]
}
