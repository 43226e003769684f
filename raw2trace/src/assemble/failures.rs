//! What to say when decoding fails.

use anyhow::{Error, Result, anyhow, ensure};
use ptrec_cli::printable;
use ptrec_raw::{Address, Tid};
use ptrec_trace::GapCause;

use crate::addresses::Miscount;
use crate::decode::DecodeGap;
use crate::memory::{Memory, OriginId};
use crate::source::{Capabilities, PacketSource};

const MOST_LISTED_FILES: usize = 40;

/// Decides which gaps are errors, and words those.
#[derive(Clone, Copy)]
pub struct Failures<'s> {
    memory: &'s Memory,
    capabilities: &'s Capabilities,
}

/// Where decoding failed.
pub struct FailureSite<'a> {
    pub tid: Tid,
    pub address: Option<Address>,
    pub bytes: &'a [u8],
    pub origin: Option<OriginId>,
}

impl<'s> Failures<'s> {
    pub fn of(source: &'s PacketSource) -> Self {
        Self { memory: &source.memory, capabilities: &source.capabilities }
    }

    /// Fails if a gap is the decoder's, and not one that recording left.
    pub fn check_gap(&self, tid: Tid, DecodeGap { gap, bytes, origin }: &DecodeGap) -> Result<()> {
        use GapCause::{BadPacket, InvalidInstruction, Mismatch, MissingCode};
        let is_failure = matches!(gap.cause, MissingCode | Mismatch | InvalidInstruction | BadPacket);
        if !is_failure || self.capabilities.has_lost_code_records {
            return Ok(());
        }
        let site = FailureSite { tid, address: gap.address, bytes, origin: *origin };
        let failure = self.describe(&gap.cause.to_string(), site, "mark it as a gap");
        Err(match self.missing_files().filter(|_| gap.cause == MissingCode) {
            Some(list) => anyhow!("{failure}. {list}"),
            None => anyhow!(failure),
        })
    }

    /// Fails for a period whose addresses contradict its packets, unless lost code may be the cause.
    pub fn check_miscount(&self, tid: Tid, miscount: &Miscount) -> Result<()> {
        let Miscount { address, psb, needed, recorded } = miscount;
        let from = address.map_or(String::new(), |address| format!(" from {address} on"));
        ensure!(
            self.capabilities.has_lost_code_records,
            "decode failure: memory addresses contradict the packets in thread {tid}{from} (the PSB period at offset \
             {psb} needs {needed} address words, and has {recorded}); no trace was written. \
             Pass --ignore-decode-failures to keep those instructions without addresses and go on"
        );
        Ok(())
    }

    pub fn unknown_instruction(&self, site: FailureSite) -> Error {
        anyhow!(self.describe("unknown instruction", site, "keep it as <unknown>"))
    }

    /// A list of the mapped files that cannot be had, if there are any.
    pub fn missing_files(&self) -> Option<String> {
        let missing = self.memory.missing_files();
        if missing.is_empty() {
            return None;
        }
        let mut list = "These files are missing".to_owned();
        if self.capabilities.needs_outside_binaries {
            list += " (--symfs DIR or `perf archive` supplies them)";
        }
        list += ":";
        for (path, error) in missing.iter().take(MOST_LISTED_FILES) {
            list += &format!("\n  {}", printable(&format!("{}: {error}", String::from_utf8_lossy(path))));
        }
        if missing.len() > MOST_LISTED_FILES {
            list += &format!("\n  and {} more", missing.len() - MOST_LISTED_FILES);
        }
        Some(list)
    }

    fn describe(&self, cause: &str, site: FailureSite, remedy: &str) -> String {
        let FailureSite { tid, address, bytes, origin } = site;
        let address = address.map_or("an unknown address".to_owned(), |address| address.to_string());
        let bytes: Vec<String> = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        let bytes =
            if bytes.is_empty() { "no bytes".to_owned() } else { format!("bytes {}", bytes.join(" ")) };
        let path = origin.map(|origin| String::from_utf8_lossy(&self.memory.origin(origin).path));
        let module = printable(path.as_deref().unwrap_or("no known module"));
        format!(
            "decode failure: {cause} in thread {tid} at {address} ({bytes}, in {module}); no trace was written. \
             Pass --ignore-decode-failures to {remedy} and go on"
        )
    }
}
