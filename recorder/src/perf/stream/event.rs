//! A PT event with its rings, and the sideband events that write into them.

use std::io;

use perf_event::Counter;
use ptrec_raw::Tid;

use crate::perf::events::{EventTarget, PtConfig, SyscallTracepoints, open_sideband, set_output};
use crate::perf::rings::{AuxArea, DataRing, RingSizes};
use crate::perf::unavailable::{ParanoidLevel, Unavailable};

/// A PT event that is ready to be enabled.
pub struct PtEvent {
    pub counter: Counter,
    pub(super) aux: AuxArea,
    /// They share the PT event's data ring, so that their records and its `PERF_RECORD_AUX` come in one order.
    sideband: Vec<Counter>,
    /// How to read the samples in the data ring, if it gets any.
    pub(super) syscalls: Option<SyscallTracepoints>,
    /// The sizes that the kernel granted, which may be smaller than those asked for.
    pub sizes: RingSizes,
}

impl PtEvent {
    /// Prepares to trace a thread, with its sideband.
    pub fn for_thread(tid: Tid, config: &PtConfig, sizes: RingSizes) -> Result<Self, Unavailable> {
        let sees_kernel = config.kernel || config.syscalls.is_some();
        let level = if sees_kernel { ParanoidLevel::Kernel } else { ParanoidLevel::User };
        let mut event = Self::open(EventTarget::Thread(tid), config, sizes, level)?;
        event.add_sideband(tid, config.syscalls).map_err(|error| Unavailable::from_open(&error, level))?;
        Ok(event)
    }

    /// Prepares to trace a whole CPU. Its sideband is left to the caller.
    pub fn for_cpu(cpu: u32, config: &PtConfig, sizes: RingSizes) -> Result<Self, Unavailable> {
        Self::open(EventTarget::Cpu(cpu), config, sizes, ParanoidLevel::WholeCpu)
    }

    /// Opens the event and maps its rings, with smaller ones for as long as they are refused.
    fn open(
        target: EventTarget,
        config: &PtConfig,
        mut sizes: RingSizes,
        level: ParanoidLevel,
    ) -> Result<Self, Unavailable> {
        loop {
            // The PSB period and the watermark depend on the size, so each try needs a new event. The one before is
            // closed by then, as it must be: a thread can have only one PT event.
            let counter =
                config.open(target, sizes.aux).map_err(|error| Unavailable::from_open(&error, level))?;
            match DataRing::map(&counter, sizes.data).and_then(|data| AuxArea::map(&counter, data, sizes.aux))
            {
                Ok(aux) => return Ok(Self { counter, aux, sideband: Vec::new(), syscalls: None, sizes }),
                Err(error) => sizes = sizes.halved().ok_or_else(|| Unavailable::from_map(&error))?,
            }
        }
    }

    fn add_sideband(&mut self, tid: Tid, syscalls: Option<SyscallTracepoints>) -> io::Result<()> {
        let sideband = open_sideband(tid)?;
        set_output(&sideband, &self.counter)?;
        self.sideband.push(sideband);
        if let Some(syscalls) = syscalls {
            self.sideband.extend(syscalls.open(EventTarget::Thread(tid), Some(&self.counter))?);
        }
        self.syscalls = syscalls;
        Ok(())
    }

    /// Runs the unit for a moment, and gives the records that the driver wrote about it.
    pub fn run_briefly(&mut self) -> io::Result<Vec<u8>> {
        self.counter.enable()?;
        self.counter.disable()?;
        Ok(self.aux.data.take().bytes)
    }
}
