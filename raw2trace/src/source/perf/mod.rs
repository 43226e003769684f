//! What `perf record -e intel_pt//` wrote.

mod binaries;
mod control_flow;
mod file;
mod queue;
mod settings;
mod traced;
mod vdso;

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use ptrec_raw::perf::{Body, Fields, Framed, Mapping, Stamp};
use ptrec_raw::{
    Address, GapCause, Generation, Hardware, Pid, SpaceId, TaskEvent, TaskEventKind, Ticks, Tid,
};
use ptrec_trace::Info;

use self::binaries::{Binaries, BuildIds, Places};
pub use self::control_flow::ensure_control_flow;
use self::file::{Attributes, Description};
use self::queue::{Chunk, Queue};
use self::settings::Settings;
use self::traced::Evidence;
use super::{Owner, Source, kcore, tasks};
use crate::memory::{Bytes, Content, Image, Layer, SpaceDraft, map_file};
use crate::warn;

pub const STANDARD_INPUT: &str = "-";

/// How the path of the kernel's own mapping begins.
const KERNEL_IMAGE: &[u8] = b"[kernel.kallsyms]";

// Features of the header.
const BUILD_IDS: u64 = 2;
const KERNEL_RELEASE: u64 = 4;
const CPU_NAME: u64 = 8;
const CPU_MODEL: u64 = 9;
const COMMAND_LINE: u64 = 11;
const EVENT_NAMES: u64 = 12;

// Bits of the PT event's `config`.
const CYC_OR_MTC: u64 = 1 << 1 | 1 << 9;
const TSC: u64 = 1 << 10;

/// Whether a path is meant for this source: a file, standard input, or the folder of `--kcore`.
pub fn is_meant(path: &Path) -> bool {
    path == Path::new(STANDARD_INPUT)
        || path.metadata().is_ok_and(|about| !about.is_dir())
        || (path.join("data").is_file() && !ptrec_raw::is_recording(path))
}

pub fn open(path: &Path, symfs: Option<PathBuf>) -> Result<Source> {
    if let Some(folder) = symfs.as_ref().filter(|folder| !folder.is_dir()) {
        bail!("--symfs {}: no such folder", folder.display());
    }
    let file = if path.is_dir() { path.join("data") } else { path.to_owned() };
    let recorded =
        file.metadata().ok().filter(|about| about.is_file()).and_then(|about| about.modified().ok());
    let content = if recorded.is_some() { map_file(&file).map_err(Into::into) } else { spool(&file) };
    let kernel = Some(path.join("kcore_dir")).filter(|folder| folder.is_dir());
    let source = content.and_then(|content| read(&content, Places { symfs, recorded }, kernel.as_deref()));
    source.with_context(|| file.display().to_string())
}

/// Code and threads are known only once all records have been read, so a pipe goes into a temporary file.
fn spool(pipe: &Path) -> Result<Content> {
    let mut copy = tempfile::NamedTempFile::new()?;
    match pipe == Path::new(STANDARD_INPUT) {
        true => io::copy(&mut io::stdin().lock(), &mut copy)?,
        false => io::copy(&mut std::fs::File::open(pipe)?, &mut copy)?,
    };
    Ok(map_file(copy.path())?)
}

/// A mapping of code, until all build-ids are known.
struct Mapped {
    length: u64,
    offset: u64,
    path: Vec<u8>,
    build_id: Vec<u8>,
}

/// What the records say. Times are perf's until its clock is known.
struct Reader<'a> {
    content: &'a Content,
    build_ids: BuildIds,
    kernel_build_id: Option<Vec<u8>>,
    settings: Option<Settings>,
    /// Samples need not name their CPU, but each CPU's event has an id of its own.
    cpu_of_id: BTreeMap<u64, u32>,
    /// The thread that each event was opened for, by the event's id.
    tid_of_id: BTreeMap<u64, Tid>,
    traced: Evidence,
    queues: BTreeMap<Owner, Queue>,
    samples: Vec<(Stamp, Chunk)>,
    losses: Vec<(Stamp, u64, GapCause)>,
    events: Vec<TaskEvent<Mapped>>,
    pokes: Vec<(u64, Address, Vec<u8>, Vec<u8>)>,
    source: Source,
}

fn read(content: &Content, places: Places, kernel: Option<&Path>) -> Result<Source> {
    let mut reader = Reader::new(content);
    let description = file::read((**content).as_ref(), |description, record, packets| {
        reader.take(description, record, packets);
    })?;
    let settings = reader.settings.take().with_context(|| no_packets(&description))?;
    let event = description.events.iter().find(|event| event.kind == settings.event_kind);
    let event = event.with_context(|| no_packets(&description))?;
    if description.is_cut_short {
        warn("the file is cut short, perhaps because perf was killed; it is converted as far as it goes");
    }
    let mut build_ids = description.features.get(&BUILD_IDS).copied().unwrap_or_default();
    while let Some(record) = build_ids.record() {
        reader.build_ids.add(record);
    }

    let has_time = event.config & TSC != 0 && description.events.iter().all(|event| event.layout.has_time());
    let conversion = settings.conversion.filter(|_| has_time);
    let ticks = |time| conversion.map_or(Ticks(0), |conversion| conversion.ticks(time));
    let has_cpus = conversion.is_some() && settings.has_switch_records;
    reader.make_streams(&settings, has_cpus)?;
    if has_cpus {
        reader.drop_other_threads(&description, event);
    }
    ensure!(
        !settings.is_cpu_wide || event.config & CYC_OR_MTC != 0 || reader.is_one_thread_a_cpu(),
        "its packets have too few time stamps to tell which thread ran; record with -e intel_pt/mtc/, or with --per-thread"
    );
    let Reader { build_ids, kernel_build_id, events, pokes, mut source, .. } = reader;
    let machine = vdso::Machine {
        kernel_release: description.text(KERNEL_RELEASE),
        kernel_build_id,
        cpu_model: description.text(CPU_MODEL),
    };
    let mut binaries = Binaries::new(places, machine, build_ids);
    let start = events.iter().map(|event| event.time.0).filter(|time| *time > 0).min().unwrap_or(1);
    source.clock = settings.conversion.map(|conversion| conversion.clock(start)).unwrap_or_default();
    source.info = info(&description);
    source.cpu = description.text(CPU_MODEL).and_then(|text| settings::parse_cpu(&text));
    source.hardware = Some(Hardware {
        config: event.config,
        nominal_ratio: settings.nominal_ratio,
        tsc_per_crystal: settings.tsc_per_crystal,
        user: !event.excludes_user,
        kernel: !event.excludes_kernel,
        ..Hardware::default()
    });
    (source.is_filtered, source.address_filters) = (!settings.filter.is_empty(), settings.traced_parts());
    source.has_end_events = true;
    if event.excludes_kernel {
        let reason = "perf recorded only user code; record with `perf record --kcore -e intel_pt//`";
        source.info.facts.push(("no-kernel-code".to_owned(), reason.to_owned()));
    } else {
        let window = |time| (ticks(time), if conversion.is_some() { ticks(time) } else { Ticks(u64::MAX) });
        add_kernel(&mut source, kernel, pokes, window)?;
    }
    let events = events.into_iter().map(|event| {
        let event = event.with_code(|address, Mapped { length, offset, path, build_id }| {
            let image = binaries.image(&path, &build_id, address);
            let offset = if path.starts_with(b"[") { 0 } else { offset };
            Layer::new(address, length, Generation(0), Bytes::File { image, offset, path })
        });
        TaskEvent { time: ticks(event.time.0), ..event }
    });
    tasks::schedule(&mut source, events.collect(), conversion.is_some(), !description.is_cut_short)?;
    Ok(source)
}

impl<'a> Reader<'a> {
    fn new(content: &'a Content) -> Self {
        Self {
            content,
            build_ids: BuildIds::default(),
            kernel_build_id: None,
            settings: None,
            cpu_of_id: BTreeMap::new(),
            tid_of_id: BTreeMap::new(),
            traced: Evidence::default(),
            queues: BTreeMap::new(),
            samples: Vec::new(),
            losses: Vec::new(),
            events: Vec::new(),
            pokes: Vec::new(),
            source: Source::default(),
        }
    }

    fn take(&mut self, description: &Description, record: Framed, packets: Range<usize>) -> Option<()> {
        let mut fields = Fields(record.content);
        match record.kind {
            file::BUILD_ID => self.build_ids.add(record)?,
            file::ID_INDEX => {
                for _ in 0..fields.u64()? {
                    let [id, _, cpu, tid] = fields.words()?;
                    self.tid_of_id.insert(id, Tid(tid as i32));
                    self.cpu_of_id.extend(u32::try_from(cpu).map(|cpu| (id, cpu)));
                }
            }
            file::AUXTRACE_INFO => self.settings = Settings::parse(fields),
            file::AUXTRACE => {
                let ([_, offset, _], tid, cpu) = (fields.words()?, fields.skip(4)?.tid()?, fields.u32()?);
                self.traced.attached.insert(tid);
                let owner = if cpu == u32::MAX { thread(tid) } else { Owner::Cpu(cpu) };
                let chunk = Chunk { content: Arc::clone(self.content), place: packets, offset };
                self.queues.entry(owner).or_default().chunks.push(chunk);
            }
            _ => {
                let layout = description.layout_of(&record);
                let (mut stamp, body) = layout.parse(record)?;
                if !layout.has_cpu() {
                    let id = record.identifier().filter(|_| layout.has_identifier());
                    stamp.cpu = id.and_then(|id| self.cpu_of_id.get(&id).copied()).unwrap_or(0);
                }
                self.take_kernels(stamp, body);
            }
        }
        Some(())
    }

    fn take_kernels(&mut self, stamp: Stamp, body: Body) {
        let time = Ticks(stamp.time);
        self.traced.seen_running.extend(thread_with_pt_on(stamp, &body));
        match body {
            Body::Mmap(Mapping { is_user: false, path, build_id: id @ [_, ..], .. })
                if path.starts_with(KERNEL_IMAGE) =>
            {
                self.kernel_build_id = Some(id.to_vec());
            }
            Body::Mmap(Mapping {
                pid,
                tid,
                address,
                length,
                offset,
                build_id,
                protection,
                is_user,
                path,
                ..
            }) => {
                if is_user && protection & Mapping::EXECUTE != 0 && !address.is_kernel() {
                    let mapped = Mapped { length, offset, path: path.to_vec(), build_id: build_id.to_vec() };
                    self.events.push(TaskEvent {
                        time,
                        cpu: stamp.cpu,
                        pid,
                        tid,
                        kind: TaskEventKind::Map(address, mapped),
                    });
                }
            }
            Body::Aux { end, flags } if flags.truncated => {
                self.losses.push((stamp, end, GapCause::BufferFull))
            }
            Body::Aux { end, flags } if flags.partial => {
                self.losses.push((stamp, end, GapCause::Virtualization))
            }
            Body::Sample(sample) if !sample.aux.is_empty() => {
                let file = (**self.content).as_ref();
                let start = sample.aux.as_ptr().addr().wrapping_sub(file.as_ptr().addr());
                // One from a compressed record is not in the file.
                let (content, start): (Content, _) = match start < file.len() {
                    true => (Arc::clone(self.content), start),
                    false => (Arc::new(sample.aux.to_vec()), 0),
                };
                self.samples
                    .push((stamp, Chunk { content, place: start..start + sample.aux.len(), offset: 0 }));
            }
            Body::Ksymbol { address, length, name } => {
                self.source.add_name(SpaceId::KERNEL, address, length, name.to_vec())
            }
            Body::TextPoke { address, old, new } => {
                self.pokes.push((stamp.time, address, old.to_vec(), new.to_vec()))
            }
            _ => {
                self.source.is_damaged |= body == Body::Lost;
                self.events.extend(TaskEvent::of_record(time, stamp, &body));
            }
        }
    }

    fn make_streams(&mut self, settings: &Settings, has_cpus: bool) -> Result<()> {
        let has_snapshots = settings.takes_snapshots || !self.samples.is_empty();
        self.samples.sort_by_key(|(stamp, _)| stamp.time);
        for (stamp, chunk) in self.samples.drain(..) {
            let owner = if has_cpus { Owner::Cpu(stamp.cpu) } else { thread(stamp.tid) };
            self.queues.entry(owner).or_default().chunks.push(chunk);
        }
        ensure!(
            !self.queues.is_empty(),
            "it holds no PT packets: nothing ran, or perf was killed before it wrote any"
        );
        for (stamp, offset, cause) in self.losses.drain(..) {
            let owner = Some(thread(stamp.tid))
                .filter(|it| self.queues.contains_key(it))
                .unwrap_or(Owner::Cpu(stamp.cpu));
            self.queues.entry(owner).and_modify(|queue| queue.losses.push((offset, cause)));
        }
        for (owner, queue) in std::mem::take(&mut self.queues) {
            ensure!(
                has_cpus || !matches!(owner, Owner::Cpu(_)),
                "it was recorded per CPU without time stamps or context-switch records, so nothing says which thread ran; \
                 record with --per-thread, or on Linux 4.3 or later without tsc=0 and --no-switch-events"
            );
            self.source.streams.push(queue.into_stream(owner, has_snapshots));
        }
        Ok(())
    }

    fn drop_other_threads(&mut self, description: &Description, pt_event: &Attributes) {
        let mut evidence = std::mem::take(&mut self.traced);
        evidence.is_inherited = pt_event.is_inherited;
        for (&id, &tid) in &self.tid_of_id {
            if description.event_with_id(id).is_some_and(|event| event.kind == pt_event.kind) {
                evidence.attached.insert(tid);
                evidence.lists_all_attached = true;
            }
        }
        self.events.sort_by_key(|event| event.time);
        traced::drop_other_threads(&mut self.events, evidence);
    }

    /// Whether PT stopped and started, and so wrote a time stamp, at each switch to a traced thread.
    fn is_one_thread_a_cpu(&self) -> bool {
        let mut started = self.events.iter().filter(|event| matches!(event.kind, TaskEventKind::Map(..)));
        started.all(|event| event.time > Ticks(0))
    }
}

/// The thread in which a record shows that PT was on, if it does.
fn thread_with_pt_on(stamp: Stamp, body: &Body) -> Option<Tid> {
    match body {
        Body::ItraceStart { tid, .. } => Some(*tid),
        Body::Aux { .. } => Some(stamp.tid),
        Body::Sample(sample) if !sample.aux.is_empty() => Some(stamp.tid),
        _ => None,
    }
}

/// A thread whose process is not known yet.
fn thread(tid: Tid) -> Owner {
    Owner::Thread(Pid(0), tid)
}

/// A poke's old bytes undo it, so it does not matter when perf copied the kernel.
fn add_kernel(
    source: &mut Source,
    folder: Option<&Path>,
    mut pokes: Vec<(u64, Address, Vec<u8>, Vec<u8>)>,
    window: impl Fn(u64) -> (Ticks, Ticks),
) -> Result<()> {
    let mut kernel = SpaceDraft::default();
    if let Some(folder) = folder {
        (source.kernel, kernel.layers) = kcore::read(folder)?;
        pokes.sort_by_key(|poke| poke.0);
        let patch = |address, bytes: &Vec<u8>| {
            Layer::new(address, bytes.len() as u64, Generation(0), Bytes::Patch(bytes.clone()))
        };
        kernel.layers.extend(pokes.iter().rev().map(|(_, address, old, _)| patch(*address, old)));
        kernel.changes = pokes
            .iter()
            .map(|(time, address, _, new)| (window(*time).0, window(*time).1, patch(*address, new)))
            .collect();
    } else {
        let image = Image::absent("record with `perf record --kcore`, or only user code with -e intel_pt//u");
        let bytes = Bytes::File { image, offset: 0, path: b"[kernel]".to_vec() };
        kernel.layers.push(Layer::new(Address(1 << 63), u64::MAX, Generation(0), bytes));
    }
    source.memory.add(SpaceId::KERNEL, kernel);
    Ok(())
}

fn info(description: &Description) -> Info {
    let facts = [("kernel", KERNEL_RELEASE), ("cpu", CPU_NAME)];
    let facts =
        facts.into_iter().filter_map(|(key, feature)| Some((key.to_owned(), description.text(feature)?)));
    let mut words = description.features.get(&COMMAND_LINE).copied().unwrap_or_default();
    words.u32();
    let command = std::iter::from_fn(|| Some(file::string(&mut words)?.to_vec())).collect();
    Info::new("perf", command, facts.collect())
}

fn no_packets(description: &Description) -> String {
    let names = || {
        let mut fields = *description.features.get(&EVENT_NAMES)?;
        let (count, length) = (fields.u32()?, fields.u32()?);
        let name = |_| {
            let (ids, name) = (fields.skip(length as usize)?.u32()?, file::string(&mut fields)?);
            fields.items(ids.into(), 8)?;
            Some(ptrec_cli::printable(&String::from_utf8_lossy(name)).into_owned())
        };
        (0..count.min(20)).map(name).collect::<Option<Vec<_>>>()
    };
    let held = names().map_or("other events".to_owned(), |names| names.join(", "));
    format!(
        "it holds samples of {held}, and no Intel PT; record with `perf record -e intel_pt//u`, or with ptrec"
    )
}
