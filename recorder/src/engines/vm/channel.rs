//! What the ptrec outside the guest and the one that is its init say to each other, over a virtual serial port.
//!
//! A message is its length in four bytes, and then its encoding by postcard. Both ends are the same build of ptrec, so
//! the messages need no version.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::disk::FileSystem;

/// The most input or output in one message. It is the capacity of a pipe.
const CHUNK: usize = 64 << 10;
/// Far above Linux's limit on a command's arguments and environment.
const MAX_MESSAGE: usize = 64 << 20;

/// The names under which QEMU offers the user's files.
pub const ROOT_SHARE: &str = "root";
pub const WORK_SHARE: &str = "work";
pub const OUTPUT_SHARE: &str = "output";

/// The one command that a guest runs, and its surroundings.
#[derive(Debug, Serialize, Deserialize)]
pub struct GuestJob {
    pub program: JobProgram,
    pub arguments: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    pub work_folder: OsString,
    pub output_folder: Option<OsString>,
    /// The file system on the guest's disk, if it has one.
    pub disk: Option<FileSystem>,
    pub umask: u32,
    /// Whether output and errors go to the same place, where their order matters.
    pub merge_output: bool,
    pub host_name: Vec<u8>,
    /// The guest resumes from a saved state, so it needs the time and fresh randomness.
    pub unix_time: Duration,
    pub random_seed: [u8; 32],
}

#[derive(Debug, Serialize, Deserialize)]
pub enum JobProgram {
    Ptrec,
    Other(OsString),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum OutputStream {
    Stdout,
    Stderr,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToGuest {
    Job(Box<GuestJob>),
    /// The answer to [`ToHost::WantInput`]. Empty at the end of the input.
    Input(Vec<u8>),
    /// Nobody reads this stream any more.
    Closed(OutputStream),
    Signal(i32),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToHost {
    /// The guest is ready to be saved.
    Booted,
    /// Input comes on request, so that unread input never holds up a signal.
    WantInput,
    Data(OutputStream, Vec<u8>),
    /// The job's status as a shell gives it, or why it could not start.
    Ended(Result<i32, String>),
}

/// The status that a shell gives for a command which this signal ended.
pub fn status_of_signal(signal: i32) -> i32 {
    128 + signal
}

/// The sending end, which threads share.
#[derive(Clone)]
pub struct PortSender(Arc<Mutex<dyn Write + Send>>);

impl PortSender {
    pub fn new(port: impl Write + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(port)))
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        let body = postcard::to_stdvec(message).map_err(io::Error::other)?;
        let whole = [&(body.len() as u32).to_le_bytes(), body.as_slice()].concat();
        self.0.lock().write_all(&whole)
    }
}

/// Waits for the next message.
pub fn receive<T: DeserializeOwned>(port: &mut impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    port.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length) as usize;
    if length > MAX_MESSAGE {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut body = vec![0; length];
    port.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(io::Error::other)
}

/// Starts a thread that carries one stream of messages. Unlike `thread::spawn`, it does not panic if it cannot.
pub fn start_thread(work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let started = thread::Builder::new().spawn(work);
    started.map_err(|error| io::Error::new(error.kind(), format!("cannot start a thread: {error}")))
}

/// The next bytes of a stream. There are none at its end, or if it cannot be read.
pub fn read_chunk(stream: &mut impl Read) -> Vec<u8> {
    let mut chunk = vec![0; CHUNK];
    loop {
        match stream.read(&mut chunk) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => {
                chunk.truncate(result.unwrap_or(0));
                return chunk;
            }
        }
    }
}
