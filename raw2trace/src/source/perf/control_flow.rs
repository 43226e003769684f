//! Refuses a `perf.data` whose packets cannot say which instructions ran. Its trace would be empty and have no gap.

use anyhow::{Result, bail, ensure};
use ptrec_raw::packet::{Packet, PacketError, PacketReader, find_psb};

use crate::source::rtit_ctl::{BRANCH, NOTNT, PT};
use crate::source::{Batches, Filtering, PacketSource};

/// Fails, naming the setting where one is to blame, unless the packets describe some control flow.
pub fn ensure_control_flow(source: &PacketSource) -> Result<()> {
    if let Some(hardware) = &source.pt_setup {
        ensure!(
            hardware.config & PT == 0 || hardware.config & BRANCH != 0,
            "perf recorded with branch=0, so the packets hold no control flow; record again without that setting"
        );
        ensure!(
            hardware.config & NOTNT == 0,
            "perf recorded with notnt=1, so the packets lack the outcomes of branches; record again without that setting"
        );
        ensure!(
            hardware.user || hardware.kernel,
            "perf recorded with both exclude_user and exclude_kernel, so the packets hold no control flow; \
             record again with -e intel_pt//u or -e intel_pt//"
        );
    }
    for batch in Batches::by_stream(source) {
        if has_an_address(&batch?.bytes) {
            return Ok(());
        }
    }
    if source.capabilities.filtering == Filtering::On {
        bail!("perf's packets hold no control flow: none of the code that its --filter selected ran");
    }
    bail!(
        "perf's packets hold no control flow: nothing ran while tracing was on, or those packets were lost; \
         --packets lists what there is"
    )
}

/// Whether a packet after a PSB gives an address, as one does wherever a path begins.
fn has_an_address(bytes: &[u8]) -> bool {
    let mut searched = 0;
    while let Some(psb) = find_psb(&bytes[searched..]) {
        let mut reader = PacketReader::new(bytes, searched + psb);
        loop {
            match reader.read() {
                Ok(Packet::TipPge(ip) | Packet::Tip(ip) | Packet::Fup(ip)) if ip.expand(&mut 0).is_some() => {
                    return true;
                }
                Ok(_) => {}
                Err(PacketError::Incomplete) => return false,
                Err(PacketError::Malformed) => break,
            }
        }
        searched = reader.offset;
    }
    false
}
