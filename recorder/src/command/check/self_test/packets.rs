//! The packets of a self-test's recording, and what of them may leave the machine.

use anyhow::{Context, Result, bail};
use ptrec_raw::packet::{PSB, Packet, PacketReader, find_psb};
use ptrec_raw::{EventKind, Recording, StreamId, StreamItem};

const PAD: u8 = 0;

/// The packets of the only thread, cut wherever the recorder lost some.
pub fn between_losses(recording: &Recording) -> Result<Vec<Vec<u8>>> {
    let mut bytes = Vec::new();
    let mut losses = Vec::new();
    for item in recording.stream(StreamId(0))? {
        let StreamItem::Slice(stored) = item? else { bail!("the recording is damaged") };
        let slice = stored.unpack().context("the recording is damaged")?;
        let gaps = slice.events.iter().filter(|event| matches!(event.kind, EventKind::Gap { .. }));
        losses.extend(gaps.filter_map(|event| event.anchor));
        bytes.extend(slice.packets);
    }
    let mut parts = Vec::new();
    for loss in losses.into_iter().rev() {
        parts.push(bytes.split_off(bytes.len().min(loss.0 as usize)));
    }
    parts.push(bytes);
    parts.reverse();
    Ok(parts)
}

/// The most bytes that a decoder would have to skip to find a PSB.
pub fn longest_without_psb(mut bytes: &[u8]) -> usize {
    let mut longest = 0;
    while let Some(distance) = find_psb(bytes) {
        longest = longest.max(distance);
        bytes = &bytes[distance + PSB.len()..];
    }
    longest.max(bytes.len())
}

/// Stretches of the packets that each begin at a PSB and say nothing about the kernel.
///
/// A trace of user code should not either. But a CPU that runs virtual machines names their control structures, and
/// some errata let a kernel address through. Physical addresses become padding. A kernel address, or bytes that are
/// no packet and so could be anything, end the stretch, because later packets depend on them.
pub fn without_kernel_addresses(mut bytes: &[u8]) -> Vec<Vec<u8>> {
    let mut stretches = Vec::new();
    while let Some(start) = find_psb(bytes) {
        let mut reader = PacketReader::new(bytes, start);
        let mut kept = Vec::new();
        let mut last_ip = 0;
        while let Ok(packet) = reader.read() {
            match packet {
                Packet::Tip(ip) | Packet::TipPge(ip) | Packet::TipPgd(ip) | Packet::Fup(ip)
                    if ip.expand(&mut last_ip).is_some_and(|address| address.is_kernel()) =>
                {
                    break;
                }
                Packet::Pip { .. } | Packet::Vmcs(_) => kept.resize(reader.offset - start, PAD),
                _ => kept.extend(&bytes[start + kept.len()..reader.offset]),
            }
        }
        bytes = &bytes[start + kept.len().max(PSB.len())..];
        stretches.push(kept);
    }
    stretches
}

#[cfg(test)]
mod tests {
    use super::*;

    const USER_TIP: &[u8] = b"\x6d\x00\x10\x40\0\0\0";

    #[test]
    fn no_address_of_the_kernels_is_kept() {
        let vmcs = b"\x02\xc8\x11\x22\x33\x44\x55";
        let pip = b"\x02\x43\x10\x22\x33\x44\0\0";
        let kernel_fup = b"\x7d\x00\x00\x00\x81\xff\xff";
        // A TIP that gives only the low 16 bits of an address near the FUP's.
        let near_it = b"\x2d\x34\x12";
        let malformed = b"\x02\xff\x81";
        let bytes =
            [b"\x81\xff".as_slice(), PSB, vmcs, pip, USER_TIP, kernel_fup, near_it, PSB, USER_TIP, malformed]
                .concat();
        let expected = [[PSB.as_slice(), &[PAD; 15], USER_TIP].concat(), [PSB, USER_TIP].concat()];
        assert_eq!(without_kernel_addresses(&bytes), expected);
    }

    #[test]
    fn the_ends_count_as_distances_from_a_psb() {
        let stream = |before, between, after| {
            [&vec![PAD; before][..], PSB, &vec![PAD; between], PSB, &vec![PAD; after]].concat()
        };
        for bytes in [stream(9, 2, 3), stream(1, 9, 3), stream(1, 2, 9)] {
            assert_eq!(longest_without_psb(&bytes), 9);
        }
    }
}
