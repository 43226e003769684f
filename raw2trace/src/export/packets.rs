//! `--packets`: lists or counts the packets.

use std::collections::BTreeMap;
use std::io::{self, Write};

use ptrec_raw::packet::{Packet, PacketError, PacketReader, find_psb};
use serde_json::json;

use crate::source::{Batch, Batches, PacketSource};

/// Scripts may read these counts without asking whether they are there.
const ALWAYS_COUNTED: &[&str] =
    &["psb", "tnt", "tip", "pge", "pgd", "fup", "pip", "vmcs", "tsc", "mtc", "cyc", "ovf"];
const MALFORMED: &str = "malformed";

/// Visits each packet from the first PSB on, with its offset in the stream. `None` is a malformed one.
fn visit(batch: &Batch, mut visitor: impl FnMut(u64, Option<Packet>) -> io::Result<()>) -> io::Result<()> {
    let bytes = &batch.bytes[..batch.length];
    let at_psb = |from: usize| {
        PacketReader::new(bytes, find_psb(&bytes[from..]).map_or(bytes.len(), |psb| from + psb))
    };
    let mut reader = at_psb(0);
    loop {
        let offset = batch.offset.0.wrapping_add(reader.offset as u64);
        match reader.read() {
            Ok(packet) => visitor(offset, Some(packet))?,
            Err(PacketError::Incomplete) => return Ok(()),
            Err(PacketError::Malformed) => {
                visitor(offset, None)?;
                reader = at_psb(reader.offset);
            }
        }
    }
}

pub fn count(source: &PacketSource, mut output: impl Write) -> anyhow::Result<()> {
    let mut counts: BTreeMap<&str, u64> = ALWAYS_COUNTED.iter().map(|name| (*name, 0)).collect();
    for batch in Batches::by_stream(source) {
        visit(&batch?, |_, packet| {
            *counts.entry(packet.map_or(MALFORMED, |packet| packet.name())).or_default() += 1;
            Ok(())
        })?;
    }
    writeln!(output, "{}", json!({ "packets": counts }))?;
    Ok(output.flush()?)
}

pub fn list(source: &PacketSource, mut output: impl Write) -> anyhow::Result<()> {
    let mut stream = None;
    let mut last_ip = 0;
    for batch in Batches::by_stream(source) {
        let batch = batch?;
        if stream.replace(batch.stream) != Some(batch.stream) && source.capabilities.names_stream_owners {
            writeln!(output, "# {}", source.streams[batch.stream].owner)?;
        }
        visit(&batch, |offset, packet| {
            let (name, detail) =
                packet.map_or((MALFORMED, String::new()), |it| (it.name(), detail(it, &mut last_ip)));
            writeln!(output, "{}", format!("{offset:016x}  {name:<7} {detail}").trim_end())
        })?;
    }
    Ok(output.flush()?)
}

fn detail(packet: Packet, last_ip: &mut u64) -> String {
    let flag = |is_set, name| if is_set { name } else { "" };
    match packet {
        Packet::Psb | Packet::Ovf => {
            *last_ip = 0;
            String::new()
        }
        Packet::Pad | Packet::PsbEnd | Packet::Stop => String::new(),
        Packet::Tnt { bits, count } => {
            (0..count).rev().map(|at| if bits >> at & 1 == 1 { 'T' } else { 'N' }).collect()
        }
        Packet::Tip(ip) | Packet::TipPge(ip) | Packet::TipPgd(ip) | Packet::Fup(ip) => {
            ip.expand(last_ip).map_or("suppressed".to_owned(), |address| address.to_string())
        }
        Packet::ModeExec { bits, interrupts } => format!("{bits}-bit{}", flag(interrupts, " if")),
        Packet::ModeTsx { in_transaction, aborted } => {
            format!("tsx{}{}", flag(in_transaction, " begin"), flag(aborted, " abort"))
        }
        Packet::Pip { cr3, non_root } => format!("{cr3:#x}{}", flag(non_root, " non-root")),
        Packet::Vmcs(value) | Packet::Tsc(value) | Packet::Mnt(value) => format!("{value:#x}"),
        Packet::Tma { crystal, fast_counter } => format!("ctc {crystal:#x} fc {fast_counter}"),
        Packet::Mtc(value) | Packet::Cbr(value) => value.to_string(),
        Packet::Cyc(cycles) => cycles.to_string(),
        Packet::Ptw { value, has_ip } => format!("{value:#x}{}", flag(has_ip, " ip")),
        Packet::ExStop { has_ip } | Packet::Bep { has_ip } => flag(has_ip, "ip").to_owned(),
        Packet::Mwait { hints, extensions } => format!("hints {hints:#x} extensions {extensions}"),
        Packet::Pwre { state, sub_state, by_hardware } => {
            format!("state {state}.{sub_state}{}", flag(by_hardware, " hardware"))
        }
        Packet::Pwrx { last, deepest, reason } => format!("last {last} deepest {deepest} reason {reason:#x}"),
        Packet::Bbp { kind, item_length } => format!("type {kind} of {item_length} bytes"),
        Packet::Bip { id: kind, value } | Packet::Evd { kind, value } => format!("{kind} {value:#x}"),
        Packet::Cfe { kind, vector, has_ip } => format!("type {kind} vector {vector}{}", flag(has_ip, " ip")),
        Packet::Trig { triggers, instructions, multiple, has_ip } => {
            let instructions = instructions.map_or(String::new(), |count| format!(" after {count}"));
            format!("{triggers:#x}{instructions}{}{}", flag(multiple, " multiple"), flag(has_ip, " ip"))
        }
    }
}
