//! An engine that has been chosen and found usable, and waits for its recording.

use std::sync::Arc;

use anyhow::Result;

use super::interface::Engine;
use super::only::Only;
use super::pt::{Pt, PtSettings};
use super::software::{Software, SoftwareSettings};
use crate::linux::Doorbell;
use crate::output::Output;

pub enum EngineSettings {
    Pt(Box<PtSettings>),
    Software { settings: SoftwareSettings, only: Option<Only> },
}

impl EngineSettings {
    /// Whether the engine changes threads' registers and memory, so that they cannot survive the supervisor's death.
    pub fn alters_program(&self) -> bool {
        match self {
            Self::Pt(_) => false,
            Self::Software { .. } => true,
        }
    }

    pub fn start(self, output: Arc<Output>, doorbell: Arc<Doorbell>) -> Result<Box<dyn Engine>> {
        Ok(match self {
            Self::Pt(settings) => Box::new(Pt::start(*settings, output)?),
            Self::Software { settings, only } => Box::new(Software::new(settings, only, output, doorbell)),
        })
    }
}
