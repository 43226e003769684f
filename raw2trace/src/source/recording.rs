//! A folder that ptrec wrote.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use ptrec_raw::loss::Evidence;
use ptrec_raw::{
    Address, CodeRecord, CodeSource, Event, EventKind, Generation, ImageId, Pid, Record, Recording, SpaceId,
    StreamId, StreamItem, TaskEvent, TaskEventKind, Ticks, Tid,
};
use ptrec_trace::{GapCause, Info, Time};
use rustc_hash::FxHashMap;

use super::capabilities::{Capabilities, RecordingLog};
use super::packet_source::{AddressFilter, PacketSource};
use super::schedule::{TaskReports, schedule};
use super::stream::{PacketStream, StreamOwner, StreamPart, StreamReader};
use super::task::Task;
use super::wall_clock::WallClock;
use crate::memory::{CodeImage, KernelSymbols, Layer, LayerBytes, SpaceDraft, TimedLayer};
use crate::messages::warn;

/// The name under which a header stores the engine that records no instructions, and so has no supervisor and no
/// streams.
const NO_ENGINE: &str = "none";

pub fn open(folder: &Path) -> anyhow::Result<PacketSource> {
    let mut recording = Recording::open(folder)?;
    let records = std::mem::take(&mut recording.records);
    let header = recording.header.clone();
    let has_cpu_streams = records.iter().any(|record| matches!(record, Record::CpuStream { .. }));
    let is_supervised = !has_cpu_streams && header.engine != NO_ENGINE;
    let is_damaged = recording.damage.is_some_and(|before| before < records.len());
    let is_whole = records.iter().any(|record| matches!(record, Record::End { .. }));

    let capabilities = Capabilities::of_recording(&header, RecordingLog { is_supervised, is_damaged });
    let evidence = if is_supervised { Evidence::of_supervised(&header) } else { Evidence::Unsupervised };
    let mut source = PacketSource::new(Info::new(&header.engine, header.command, header.facts), capabilities);
    source.evidence = evidence;
    source.settings = header.settings;
    source.pt_setup = header.hardware;
    if is_damaged {
        warn(
            "the recording's log is damaged, so threads may be missing, and code that it described is a gap",
        );
        source.incomplete = Some(GapCause::Damaged);
    } else if !is_whole {
        source.incomplete = Some(GapCause::CutShort);
    }

    let files = RecordingFiles { recording: Arc::new(recording), images: FxHashMap::default(), is_whole };
    let LogContent { mut events, stream_starts } = read_log(records, files, &mut source)?;
    if is_supervised {
        give_to_threads(&mut source.tasks, events, &stream_starts, header.begins_late);
        return Ok(source);
    }
    if is_damaged {
        // The kernel's reports of threads were in the log, so some of them are missing.
        let kind = TaskEventKind::Lost;
        events.push(TaskEvent { time: Ticks(u64::MAX), cpu: u32::MAX, pid: Pid(0), tid: Tid(0), kind });
    }
    schedule(&mut source, TaskReports { events, has_time: true, is_whole })?;
    Ok(source)
}

/// What [`read_log`] cannot put into the source yet.
#[derive(Default)]
struct LogContent {
    /// The kernel's reports about threads.
    events: Vec<TaskEvent<Layer>>,
    /// When each thread's stream began.
    stream_starts: Vec<Ticks>,
}

/// Gives the source its streams, code, names and clock.
fn read_log(
    records: Vec<Record>,
    mut files: RecordingFiles,
    source: &mut PacketSource,
) -> anyhow::Result<LogContent> {
    let mut content = LogContent::default();
    let mut spaces = BTreeMap::<SpaceId, SpaceDraft>::new();
    let mut readings = Vec::new();
    for (index, record) in records.into_iter().enumerate() {
        if files.recording.damage == Some(index) {
            invalidate_later_generations(&mut spaces);
        }
        match record {
            Record::Clock { ticks, unix_nanos } => readings.push((ticks, Time(unix_nanos))),
            Record::Stream { id, pid, tid, name, time } => {
                let mut stream = files.stream(id, StreamOwner::Thread(pid, tid))?;
                if source.capabilities.has_addresses {
                    let recording = Arc::clone(&files.recording);
                    stream.open_addresses = Some(Box::new(move || Ok(recording.addresses(id)?)));
                }
                source.streams.push(stream);
                source.tasks.push(Task { pid, tid, name, ..Task::default() });
                content.stream_starts.push(time);
            }
            Record::CpuStream { id, cpu } => source.streams.push(files.stream(id, StreamOwner::Cpu(cpu))?),
            Record::Code(CodeRecord { space, generation, address, source }) => {
                spaces.entry(space).or_default().layers.push(files.layer(address, generation, source));
            }
            Record::Change { space, address, source, earliest, latest } => {
                let layer = files.layer(address, Generation(0), source);
                add_change(space, spaces.entry(space).or_default(), TimedLayer { earliest, latest, layer });
            }
            Record::Name { space, address, length, name } => source.names.add(space, address, length, name),
            Record::KernelSymbols { image } => match files.recording.image(image) {
                Ok(kallsyms) => source.kernels.host = KernelSymbols::parse(&kallsyms),
                Err(error) => warn(format_args!("kernel code will have no names: {error}")),
            },
            Record::Task(event) => content
                .events
                .push(event.with_code(|address, code| files.layer(address, Generation(0), code))),
            Record::Tracepoint { name, format } => source.info.tracepoints.push((name, format)),
            Record::AddressFilter { path, offsets } => {
                source.address_filters.push(AddressFilter { path, offsets })
            }
            Record::End { status } => source.info.status = status,
        }
    }
    // A stream may have reached the disk with a generation whose records did not.
    if !files.is_whole && source.capabilities.has_generation_events {
        invalidate_later_generations(&mut spaces);
    }
    source.clock = WallClock::new(readings);
    for (id, space) in spaces {
        source.memory.add(id, space);
    }
    Ok(content)
}

/// Adds code that changed at some moment between two times.
///
/// A space's generations are in one order, so a change with a long window would make the time of every other change
/// in that window uncertain too. The kernel patches itself often, so there the change is split into two of exact
/// times: its own addresses become uncertain at the first, and get their new code at the second.
fn add_change(id: SpaceId, space: &mut SpaceDraft, change: TimedLayer) {
    let TimedLayer { earliest, latest, layer } = change;
    if id == SpaceId::KERNEL && earliest < latest {
        let uncertain = Layer { bytes: LayerBytes::Uncertain, range: layer.range.clone(), ..layer };
        space.changes.push(TimedLayer { earliest, latest: earliest, layer: uncertain });
        space.changes.push(TimedLayer { earliest: latest, latest, layer });
    } else {
        space.changes.push(TimedLayer { earliest, latest, layer });
    }
}

/// Gives each tracepoint and each new name to the stream that its thread had at the time. If the recording
/// `begins_late`, events from before a thread's stream are outside the window, and are dropped.
fn give_to_threads(
    tasks: &mut [Task],
    mut events: Vec<TaskEvent<Layer>>,
    stream_starts: &[Ticks],
    begins_late: bool,
) {
    let by_tid: BTreeMap<_, _> =
        (0..tasks.len()).map(|task| ((tasks[task].tid, stream_starts[task]), task)).collect();
    events.sort_by_key(|event| event.time);
    let opened = stream_starts.iter().min().copied().unwrap_or_default();
    for TaskEvent { time, tid, kind, .. } in events.into_iter().filter(|event| event.time >= opened) {
        // A new thread is in the kernel for a while before its stream begins.
        let later = by_tid.range((tid, time)..=(tid, Ticks(u64::MAX))).next().filter(|_| !begins_late);
        let task = by_tid.range((tid, Ticks(0))..=(tid, time)).next_back().or(later).map(|(_, task)| *task);
        let (task, kind) = match (task, kind) {
            (Some(task), TaskEventKind::Thread(kind @ (EventKind::Tracepoint(_) | EventKind::Name(_)))) => {
                (task, kind)
            }
            (task, TaskEventKind::Lost | TaskEventKind::Thread(EventKind::EventsLost)) => {
                (task.unwrap_or(0), EventKind::EventsLost)
            }
            _ => continue,
        };
        if let Some(task) = tasks.get_mut(task) {
            task.timed.push(Event { anchor: None, time, kind });
        }
    }
}

/// A lost record may have replaced any code, so what is known so far says nothing about the generations to come.
fn invalidate_later_generations(spaces: &mut BTreeMap<SpaceId, SpaceDraft>) {
    for space in spaces.values_mut() {
        let latest = space.layers.iter().map(|layer| layer.generation).max().unwrap_or_default();
        let next = Generation(latest.0.saturating_add(1));
        space.layers.push(Layer::new(Address(0), u64::MAX, next, LayerBytes::Uncertain));
    }
}

/// The recording's streams and code images, which are read only when they are needed.
struct RecordingFiles {
    recording: Arc<Recording>,
    /// The images that have been asked for.
    images: FxHashMap<ImageId, Arc<CodeImage>>,
    is_whole: bool,
}

impl RecordingFiles {
    fn layer(&mut self, address: Address, generation: Generation, source: CodeSource) -> Layer {
        let length = source.length();
        let bytes = match source {
            CodeSource::Image { image, offset, path, .. } => {
                LayerBytes::File { image: self.open(image), offset, path }
            }
            CodeSource::Patch(bytes) => LayerBytes::Patch(bytes),
            CodeSource::Generated(bytes) => LayerBytes::Generated(bytes),
            CodeSource::Unknown { .. } => LayerBytes::Uncertain,
        };
        Layer::new(address, length, generation, bytes)
    }

    fn stream(&self, id: StreamId, owner: StreamOwner) -> anyhow::Result<PacketStream> {
        let (recording, is_whole) = (Arc::clone(&self.recording), self.is_whole);
        Ok(PacketStream::new(owner, recording.stream(id)?.stored_length, move || {
            parts(&recording, id, is_whole)
        }))
    }

    fn open(&mut self, id: ImageId) -> Arc<CodeImage> {
        let new = || CodeImage::copied(Arc::clone(&self.recording), id, !self.is_whole);
        Arc::clone(self.images.entry(id).or_insert_with(new))
    }
}

fn parts(recording: &Recording, id: StreamId, is_whole: bool) -> anyhow::Result<StreamReader> {
    let mut items = recording.stream(id)?.peekable();
    // A recorder that was stopped may have written half a frame, which is no damage.
    let items = std::iter::from_fn(move || {
        items
            .next()
            .filter(|item| is_whole || !matches!(item, Ok(StreamItem::Damage)) || items.peek().is_some())
    });
    Ok(Box::new(items.map(|item| {
        Ok(match item? {
            StreamItem::Slice(stored) => {
                StreamPart { slice: stored.try_unpack()?, stored_length: stored.stored_length() }
            }
            StreamItem::Damage => StreamPart { slice: None, stored_length: 0 },
        })
    })))
}
