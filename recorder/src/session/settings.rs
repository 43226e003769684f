//! All that is settled before a session starts.
//!
//! What only the supervisor can honour, such as a window or snapshots, stands only in [`SupervisedSettings`]. So a
//! session cannot be asked for something that its way of recording would ignore.

use std::path::PathBuf;
use std::time::Duration;

use ptrec_raw::{Header, Tid};

use crate::engines::EngineSettings;
use crate::engines::observer::ObserverSettings;
use crate::linux::CommandSettings;
use crate::supervisor::{TriggerSettings, WindowSettings};

pub struct SessionSettings {
    pub recording: RecordingSettings,
    pub method: Method,
}

/// What holds for every way to record.
pub struct RecordingSettings {
    pub folder: PathBuf,
    pub header: Header,
    /// The recording ends this long after the first thread or CPU began to be recorded.
    pub duration: Option<Duration>,
    /// The recording ends when it has this many bytes.
    pub max_size: Option<u64>,
    pub prints_statistics: bool,
}

pub enum Method {
    Supervised(Box<SupervisedSettings>),
    Observed(Box<ObservedSettings>),
}

/// The supervisor follows threads, and hands them to an engine.
pub struct SupervisedSettings {
    pub subject: SupervisedSubject,
    pub engine: EngineSettings,
    pub window: WindowSettings,
    pub snapshots: Option<SnapshotSettings>,
    /// What the observer records beside the engine.
    pub tracepoints: Option<ObserverSettings>,
}

pub enum SupervisedSubject {
    Command(CommandSettings),
    /// A running process, by the id of any of its threads.
    Process {
        id: Tid,
        /// Whether the process has started ptrec itself, through `ptrec-region`. It then writes a line to our standard
        /// input when it may be traced, and waits for one on our standard output.
        has_handshake: bool,
    },
}

pub struct SnapshotSettings {
    /// How many bytes of packets each thread keeps.
    pub size: u64,
    pub trigger: Option<TriggerSettings>,
}

/// The observer records alone.
pub struct ObservedSettings {
    pub subject: ObservedSubject,
    pub observer: ObserverSettings,
}

pub enum ObservedSubject {
    Command(CommandSettings),
    /// A running process, by the id of any of its threads.
    Process(Tid),
    /// Whole CPUs, until the user or a limit ends the recording.
    Machine,
    /// Whole CPUs, while a command runs.
    MachineDuring(CommandSettings),
}
