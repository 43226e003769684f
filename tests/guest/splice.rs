//! Builds what a KVM host would have recorded, from a host's recording and a guest's.
//!
//! The packets follow "Tracing and VMX Operation" in Intel's manual. `vmptrld` writes a VMCS packet. A VM entry
//! writes a PIP with the non-root bit, and a TIP. A VM exit writes a FUP, a PIP without that bit, and a TIP.

use std::collections::{BTreeSet, VecDeque};
use std::fs;
use std::ops::Range;
use std::path::Path;

use ptrec_raw::packet::{PSB, Packet, PacketReader, find_psb};
use ptrec_raw::{
    Address, CodeRecord, CodeSource, Event, Generation, Record, Recording, RecordingWriter, SpaceId,
    StreamId, StreamItem,
};

pub const VMCS: u64 = 0x1_2345_6000;
/// The host's way in and out, where a module could be: `vmptrld [rax]`, `vmresume`, and after an exit `jmp rax`.
const SWITCHER_CODE: [u8; 8] = [0x0f, 0xc7, 0x30, 0x0f, 0x01, 0xc3, 0xff, 0xe0];
pub const SWITCHER: Range<u64> = 0xffff_ffff_e000_0000..0xffff_ffff_e000_0008;
const EXIT_POINT: u64 = SWITCHER.start + 6;

const TIP: u8 = 0x0d;
const FUP: u8 = 0x1d;
const MODE_64_BIT: [u8; 2] = [0x99, 0x01];

/// What a guest does from one VM entry to the next exit.
pub struct Stay {
    pub page_table: u64,
    pub entry: u64,
    pub packets: Vec<u8>,
    pub exit: u64,
}

/// A packet, with any address written out, so that it can go anywhere.
struct Loose {
    packet: Packet,
    address: Option<u64>,
    bytes: Vec<u8>,
}

fn with_address(opcode: u8, address: u64) -> Vec<u8> {
    [&[opcode | 6 << 5], &address.to_le_bytes()[..]].concat()
}

fn pip(page_table: u64, is_guest: bool) -> [u8; 8] {
    (0x4302 | u64::from(is_guest) << 16 | page_table >> 5 << 17).to_le_bytes()
}

fn vmcs() -> Vec<u8> {
    (0xc802 | VMCS >> 12 << 16).to_le_bytes()[..7].to_vec()
}

/// A PSB+ in a guest, with a time of the guest's own. The manual leaves the order open, and real CPUs begin with the FUP.
fn header(page_table: u64, address: u64, begins_with_fup: bool) -> Vec<u8> {
    let (time, end) = (vec![0x19, 1, 0, 0, 0, 0, 0, 0], [0x02, 0x23]);
    let place = [&MODE_64_BIT[..], &with_address(FUP, address)].concat();
    let mut parts = [place, pip(page_table, true).into(), vmcs(), time];
    if !begins_with_fup {
        parts.reverse();
    }
    [&PSB[..], &parts.concat(), &end].concat()
}

/// About this many bytes in which a guest stays at one address.
pub fn without_progress(page_table: u64, address: u64, length: usize) -> Vec<u8> {
    let period = [header(page_table, address, true), vec![0; 4096]].concat();
    period.repeat(length / period.len())
}

fn cpu_streams(recording: &Recording) -> Vec<StreamId> {
    let id = |record: &Record| if let Record::CpuStream { id, .. } = record { Some(*id) } else { None };
    recording.records.iter().filter_map(id).collect()
}

fn read(recording: &Recording, stream: StreamId) -> Vec<Loose> {
    let mut bytes = Vec::new();
    for item in recording.stream(stream).unwrap() {
        let StreamItem::Slice(stored) = item.unwrap() else { panic!("the recording is damaged") };
        let slice = stored.unpack().unwrap();
        assert_eq!(slice.events, [] as [Event; 0]);
        bytes.extend(slice.packets);
    }
    let (mut reader, mut last) = (PacketReader::new(&bytes, find_psb(&bytes).unwrap()), 0);
    let next = || {
        let (start, packet) = (reader.offset, reader.read().ok()?);
        let address = match packet {
            Packet::Tip(ip) | Packet::TipPge(ip) | Packet::TipPgd(ip) | Packet::Fup(ip) => {
                ip.expand(&mut last).map(|it| it.0)
            }
            _ => None,
        };
        if packet == Packet::Psb {
            last = 0;
        }
        let bytes = &bytes[start..reader.offset];
        let bytes = address.map_or_else(|| bytes.to_vec(), |address| with_address(bytes[0] & 0x1f, address));
        Some(Loose { packet, address, bytes })
    };
    std::iter::from_fn(next).collect()
}

fn page_table(loose: &Loose) -> Option<u64> {
    if let Packet::Pip { cr3, .. } = loose.packet { Some(cr3) } else { None }
}

/// Cuts the recording of one CPU into stays. Some exits come after a branch, in user or kernel code; some in the
/// middle of a block; and some in place of an interrupt, which the next entry then delivers.
pub fn stays(recording: &Path) -> Vec<Stay> {
    const EXITS_OF_EACH_KIND: usize = 60;
    let recording = Recording::open(recording).unwrap();
    let all = read(&recording, cpu_streams(&recording)[0]);
    let kind = |loose: &Loose| match (loose.packet, loose.address) {
        (Packet::Tip(_), Some(target)) => Some(usize::from(Address(target).is_kernel())),
        (Packet::Fup(_), _) => Some(2),
        _ => None,
    };
    let odds = [0, 1, 2]
        .map(|it| 1 + all.iter().filter(|loose| kind(loose) == Some(it)).count() / EXITS_OF_EACH_KIND);
    let mut random = fastrand::Rng::with_seed(8);

    let mut table = all.iter().find_map(page_table).unwrap();
    let (mut stays, mut open, mut in_header) = (Vec::new(), None::<Stay>, false);
    for loose in &all {
        table = page_table(loose).unwrap_or(table);
        in_header = loose.packet == Packet::Psb || (in_header && loose.packet != Packet::PsbEnd);
        let enter = |entry, packets| Some(Stay { page_table: table, entry, packets, exit: 0 });
        let is_exit = kind(loose).is_some_and(|kind| random.usize(..odds[kind]) == 0);
        let Some(stay) = &mut open else {
            if let Packet::Tip(_) | Packet::TipPge(_) = loose.packet {
                open = enter(loose.address.unwrap(), Vec::new());
            }
            continue;
        };
        stay.exit = loose.address.unwrap_or(stay.exit);
        let here = stay.exit;
        match loose.packet {
            Packet::Fup(_) if in_header && is_exit => {
                stays.extend(std::mem::replace(&mut open, enter(here, header(table, here, random.bool()))));
            }
            Packet::Fup(_) if in_header => stay.packets.extend(header(table, here, random.bool())),
            _ if in_header => {}
            Packet::Fup(_) if is_exit => stays.extend(open.take()),
            Packet::Tip(_) if is_exit => {
                stay.packets.extend(&loose.bytes);
                stays.extend(std::mem::replace(&mut open, enter(here, Vec::new())));
            }
            Packet::Fup(_) | Packet::Tip(_) | Packet::Tnt { .. } => stay.packets.extend(&loose.bytes),
            Packet::Pip { .. } => stay.packets.extend(pip(table, true)),
            // Where the guest's own tracing paused, the host resumes it elsewhere.
            Packet::TipPgd(_) => {
                stay.packets.truncate(stay.packets.len() - with_address(FUP, 0).len());
                stays.extend(open.take());
            }
            // The host's clock does not run while the guest does.
            _ => {}
        }
    }
    assert!(open.is_none(), "the guest's recording ends with tracing on");
    stays
}

/// Copies a host's recording. Wherever its kernel branches indirectly to one of `sites`, the next stay comes first.
pub fn splice(host: &Path, sites: &BTreeSet<u64>, stays: Vec<Stay>, into: &Path) {
    let (recording, mut stays) = (Recording::open(host).unwrap(), VecDeque::from(stays));
    let writer = RecordingWriter::create(into, &recording.header).unwrap();
    for image in fs::read_dir(host.join("code")).unwrap().map(Result::unwrap) {
        fs::hard_link(image.path(), into.join("code").join(image.file_name())).unwrap();
    }
    let source = CodeSource::Generated(SWITCHER_CODE.into());
    let switcher = CodeRecord {
        space: SpaceId::KERNEL,
        generation: Generation(0),
        address: Address(SWITCHER.start),
        source,
    };
    recording.records.chunks(256).for_each(|records| _ = writer.append(records).unwrap());
    // It comes last, to lie over the record that calls the whole module area unknown.
    writer.append(&[Record::Code(switcher)]).unwrap();
    for stream in cpu_streams(&recording) {
        let (mut packets, mut table) = (Vec::new(), 0);
        for loose in read(&recording, stream) {
            table = page_table(&loose).unwrap_or(table);
            let is_site =
                matches!(loose.packet, Packet::Tip(_)) && loose.address.is_some_and(|it| sites.contains(&it));
            if is_site && let Some(stay) = stays.pop_front() {
                packets.extend([with_address(TIP, SWITCHER.start), vmcs()].concat());
                packets.extend(
                    [&pip(stay.page_table, true)[..], &MODE_64_BIT, &with_address(TIP, stay.entry)].concat(),
                );
                packets.extend(stay.packets);
                packets.extend(
                    [&with_address(FUP, stay.exit)[..], &pip(table, false), &with_address(TIP, EXIT_POINT)]
                        .concat(),
                );
            }
            packets.extend(loose.bytes);
        }
        let mut stream = writer.stream(stream);
        packets.chunks(1 << 19).for_each(|slice| _ = stream.append(slice, &[]).unwrap());
    }
    assert_eq!(stays.len(), 0, "stays for which the host has no site");
}
