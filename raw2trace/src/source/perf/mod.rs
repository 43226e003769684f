//! What `perf record -e intel_pt//` wrote.
//!
//! A `perf.data` holds the packets of each AUX area, which is a CPU's or a thread's, among the kernel's side-band
//! records. Those records are not in order of time, and the build-ids come last. So the whole file is read first, and
//! only then turned into a source. The packets stay where they are in the mapped file.
//!
//! Unlike a recording of ptrec's, the file holds no code. Binaries are looked for when the decoder first needs them,
//! and refused unless they are the ones that ran. A file whose packets cannot be attributed to threads is refused too,
//! with the option of perf's that would help: a trace with the wrong code or the wrong thread is worse than none.
//!
//! | File | Job |
//! |---|---|
//! | `abi`, `file` | the container |
//! | `records`, `auxtrace_info` | what its records say |
//! | `queue` | joins an AUX area's buffers into a stream |
//! | `traced` | which threads perf traced |
//! | `binaries`, `vdso` | finds the code |
//! | `control_flow` | refuses packets that describe no instructions |

pub mod abi;
mod auxtrace_info;
mod binaries;
mod control_flow;
mod file;
mod queue;
mod records;
mod traced;
mod vdso;

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use ptrec_raw::{Generation, Hardware, SpaceId, TaskEvent, Ticks};
use ptrec_symbols::KERNEL_IMAGE;
use ptrec_trace::Info;

use self::abi::{
    HEADER_BUILD_ID, HEADER_CMDLINE, HEADER_CPUDESC, HEADER_CPUID, HEADER_EVENT_DESC, HEADER_OSRELEASE,
};
use self::auxtrace_info::{AuxtraceInfo, TscConversion};
use self::binaries::{Binaries, SearchPaths};
pub use self::control_flow::ensure_control_flow;
use self::file::{EventAttr, PerfHeader};
use self::records::{CpuStreams, MappedFile, Records, TextPoke};
use super::capabilities::{Capabilities, PerfDataFacts};
use super::packet_source::PacketSource;
use super::schedule::{TaskReports, schedule};
use super::{kcore, rtit_ctl};
use crate::memory::{CodeImage, Content, KERNEL_HALF, Layer, LayerBytes, SpaceDraft, TimedLayer, map_file};
use crate::messages::warn;

const STANDARD_INPUT: &str = "-";
/// How many of a file's events are named in the message that it has no PT.
const MOST_LISTED_EVENTS: u32 = 20;

/// Whether a path is meant for this source: a file, standard input, or the folder of `--kcore`.
pub fn is_meant(path: &Path) -> bool {
    path == Path::new(STANDARD_INPUT)
        || path.metadata().is_ok_and(|about| !about.is_dir())
        || (path.join("data").is_file() && !ptrec_raw::is_recording(path))
}

pub fn open(path: &Path, symfs: Option<PathBuf>) -> Result<PacketSource> {
    if let Some(folder) = symfs.as_ref().filter(|folder| !folder.is_dir()) {
        bail!("--symfs {}: no such folder", folder.display());
    }
    let file = if path.is_dir() { path.join("data") } else { path.to_owned() };
    let recorded =
        file.metadata().ok().filter(|about| about.is_file()).and_then(|about| about.modified().ok());
    let content = if recorded.is_some() { map_file(&file).map_err(Into::into) } else { spool(&file) };
    let kernel = Some(path.join("kcore_dir")).filter(|folder| folder.is_dir());
    let source =
        content.and_then(|content| read(&content, SearchPaths { symfs, recorded }, kernel.as_deref()));
    source.with_context(|| file.display().to_string())
}

/// Code and threads are known only once all records have been read, so a pipe goes into a temporary file.
fn spool(pipe: &Path) -> Result<Content> {
    let mut copy = tempfile::NamedTempFile::new()?;
    if pipe == Path::new(STANDARD_INPUT) {
        io::copy(&mut io::stdin().lock(), &mut copy)?;
    } else {
        io::copy(&mut std::fs::File::open(pipe)?, &mut copy)?;
    }
    Ok(map_file(copy.path())?)
}

fn read(content: &Content, search: SearchPaths, kcore: Option<&Path>) -> Result<PacketSource> {
    let mut records = Records::default();
    let header = file::read((**content).as_ref(), |header, record, packets| {
        records.add(content, header, record, packets);
    })?;
    let pt = records.auxtrace_info.take().with_context(|| no_packets(&header))?;
    let event = header.events.iter().find(|event| event.kind == pt.event_kind);
    let event = event.with_context(|| no_packets(&header))?;
    if header.is_cut_short {
        warn("the file is cut short, perhaps because perf was killed; it is converted as far as it goes");
    }
    let mut build_ids = header.features.get(&HEADER_BUILD_ID).copied().unwrap_or_default();
    while let Some(record) = build_ids.record() {
        records.build_ids.add(record);
    }

    // Records can be put among the packets only if both have times, and one clock can be turned into the other.
    let has_time =
        event.config & rtit_ctl::TSC != 0 && header.events.iter().all(|event| event.layout.has_time());
    let conversion = pt.conversion.filter(|_| has_time);
    let mut source = describe(&header, &pt, event, &records);
    if conversion.is_some() && pt.has_switch_records {
        source.streams = records.take_streams(&pt, CpuStreams::Splittable)?;
        records.drop_other_threads(&header, event);
    } else {
        source.streams = records.take_streams(&pt, CpuStreams::Unsplittable)?;
    }
    // For a command that perf started, PT stops and starts at each switch, and so writes a time stamp there. Otherwise
    // it may run on through switches, and needs finer timing packets.
    let has_fine_time = event.config & (rtit_ctl::CYC | rtit_ctl::MTC) != 0;
    ensure!(
        !pt.is_cpu_wide || has_fine_time || !records.has_existing_processes(),
        "its packets have too few time stamps to tell which thread ran; record with -e intel_pt/mtc/, or with --per-thread"
    );

    let Records { build_ids, kernel_build_id, events, pokes, names, .. } = records;
    source.names = names;
    let start = events.iter().map(|event| event.time.0).filter(|time| *time > 0).min().unwrap_or(1);
    source.clock = pt.conversion.map(|conversion| conversion.clock(start)).unwrap_or_default();
    if event.excludes_kernel {
        let reason = "perf recorded only user code; record with `perf record --kcore -e intel_pt//`";
        source.info.facts.push(("no-kernel-code".to_owned(), reason.to_owned()));
    } else {
        add_kernel(&mut source, kcore, pokes, conversion)?;
    }
    let machine = vdso::RecordingMachine {
        kernel_release: header.text(HEADER_OSRELEASE),
        kernel_build_id,
        cpu_model: header.text(HEADER_CPUID),
    };
    let events = resolve(events, Binaries::new(search, machine, build_ids), conversion);
    schedule(
        &mut source,
        TaskReports { events, has_time: conversion.is_some(), is_whole: !header.is_cut_short },
    )?;
    Ok(source)
}

/// A source that says how the file was recorded, and has no streams or code yet.
fn describe(header: &PerfHeader, pt: &AuxtraceInfo, event: &EventAttr, records: &Records) -> PacketSource {
    let capabilities = Capabilities::of_perf_data(PerfDataFacts {
        cpu: header.text(HEADER_CPUID).and_then(|text| auxtrace_info::parse_cpu(&text)),
        has_filter: !pt.filter.is_empty(),
        has_lost_records: records.has_lost_records,
    });
    let mut source = PacketSource::new(info(header), capabilities);
    source.address_filters = pt.traced_parts();
    source.pt_setup = Some(Hardware {
        config: event.config,
        nominal_ratio: pt.nominal_ratio,
        tsc_per_crystal: pt.tsc_per_crystal,
        user: !event.excludes_user,
        kernel: !event.excludes_kernel,
        ..Hardware::default()
    });
    source
}

/// Gives events the packets' clock, and mappings their files.
fn resolve(
    events: Vec<TaskEvent<MappedFile>>,
    mut binaries: Binaries,
    conversion: Option<TscConversion>,
) -> Vec<TaskEvent<Layer>> {
    let events = events.into_iter().map(|event| {
        let event = event.with_code(|address, MappedFile { length, offset, path, build_id }| {
            let image = binaries.image(&path, &build_id, address);
            // For memory that is no file, such as `[vdso]`, the reported offset means nothing.
            let offset = if path.starts_with(b"[") { 0 } else { offset };
            Layer::new(address, length, Generation(0), LayerBytes::File { image, offset, path })
        });
        TaskEvent { time: conversion.map_or(Ticks(0), |conversion| conversion.ticks(event.time.0)), ..event }
    });
    events.collect()
}

/// Adds the kernel's code from the folder that `--kcore` wrote, or else a stand-in that says how to get it.
fn add_kernel(
    source: &mut PacketSource,
    folder: Option<&Path>,
    mut pokes: Vec<TextPoke>,
    conversion: Option<TscConversion>,
) -> Result<()> {
    let mut kernel = SpaceDraft::default();
    if let Some(folder) = folder {
        (source.kernels.host, kernel.layers) = kcore::read(folder)?;
        pokes.sort_by_key(|poke| poke.time);
        let patch = |address, bytes: &[u8]| {
            Layer::new(address, bytes.len() as u64, Generation(0), LayerBytes::Patch(bytes.to_vec()))
        };
        // Undoing all pokes, latest first, gives the code at the start whenever perf made its copy.
        kernel.layers.extend(pokes.iter().rev().map(|poke| patch(poke.address, &poke.old)));
        for poke in &pokes {
            let (earliest, latest) = match conversion {
                Some(conversion) => (conversion.ticks(poke.time), conversion.ticks(poke.time)),
                None => (Ticks(0), Ticks(u64::MAX)),
            };
            kernel.changes.push(TimedLayer { earliest, latest, layer: patch(poke.address, &poke.new) });
        }
    } else {
        let image =
            CodeImage::absent("record with `perf record --kcore`, or only user code with -e intel_pt//u");
        let bytes = LayerBytes::File { image, offset: 0, path: KERNEL_IMAGE.to_vec() };
        kernel.layers.push(Layer::new(KERNEL_HALF, u64::MAX, Generation(0), bytes));
    }
    source.memory.add(SpaceId::KERNEL, kernel);
    Ok(())
}

fn info(header: &PerfHeader) -> Info {
    let facts = [("kernel", HEADER_OSRELEASE), ("cpu", HEADER_CPUDESC)];
    let facts = facts.into_iter().filter_map(|(key, feature)| Some((key.to_owned(), header.text(feature)?)));
    let mut words = header.features.get(&HEADER_CMDLINE).copied().unwrap_or_default();
    let _count = words.u32();
    let command = std::iter::from_fn(|| Some(file::string(&mut words)?.to_vec())).collect();
    Info::new("perf", command, facts.collect())
}

fn no_packets(header: &PerfHeader) -> String {
    let names = || {
        let mut fields = *header.features.get(&HEADER_EVENT_DESC)?;
        let count = fields.u32()?;
        let attr_length = fields.u32()?;
        let name = |_| {
            let ids = fields.skip(attr_length as usize)?.u32()?;
            let name = file::string(&mut fields)?;
            fields.items(ids.into(), 8)?;
            Some(ptrec_cli::printable(&String::from_utf8_lossy(name)).into_owned())
        };
        (0..count.min(MOST_LISTED_EVENTS)).map(name).collect::<Option<Vec<_>>>()
    };
    let held = names().map_or("other events".to_owned(), |names| names.join(", "));
    format!(
        "it holds samples of {held}, and no Intel PT; record with `perf record -e intel_pt//u`, or with ptrec"
    )
}
