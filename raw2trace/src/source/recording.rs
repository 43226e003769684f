//! A folder that ptrec wrote.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use ptrec_raw::loss::Evidence;
use ptrec_raw::{
    Address, Code, CodeSource, Event, EventKind, Generation, ImageId, Record, Recording, SpaceId, StreamId,
    StreamItem, TaskEvent, TaskEventKind, Ticks,
};
use ptrec_trace::{GapCause, Info, Time};
use rustc_hash::FxHashMap;

use super::{Clock, Owner, Part, Parts, Source, Stream, Task, tasks};
use crate::memory::{Bytes, Image, KernelSymbols, Layer, SpaceDraft};
use crate::warn;

/// The engine that records no instructions, and so has no supervisor and no streams.
const NO_ENGINE: &str = "none";

pub fn open(folder: &Path) -> anyhow::Result<Source> {
    let mut recording = Recording::open(folder)?;
    let (records, header) = (std::mem::take(&mut recording.records), recording.header.clone());
    let has_cpu_streams = records.iter().any(|record| matches!(record, Record::CpuStream { .. }));
    let is_supervised = !has_cpu_streams && header.engine != NO_ENGINE;
    let mut source = Source {
        evidence: if is_supervised { Evidence::of_supervised(&header) } else { Evidence::Unsupervised },
        settings: header.settings,
        info: Info::new(&header.engine, header.command, header.facts),
        cpu: header.cpu,
        hardware: header.hardware,
        has_end_events: true,
        is_damaged: recording.damage.is_some_and(|before| before < records.len()),
        is_filtered: header.is_filtered,
        ..Source::default()
    };
    if source.is_damaged {
        warn(
            "the recording's log is damaged, so threads may be missing, and code that it described is a gap",
        );
    }
    let is_whole = records.iter().any(|record| matches!(record, Record::End { .. }));
    if source.is_damaged {
        source.incomplete = Some(GapCause::Damaged);
    } else if !is_whole {
        source.incomplete = Some(GapCause::CutShort);
    }
    let mut images = Images { recording: Arc::new(recording), opened: FxHashMap::default(), is_whole };
    let mut spaces = BTreeMap::<SpaceId, SpaceDraft>::new();
    let (mut readings, mut events, mut beginnings) = (Vec::new(), Vec::new(), Vec::new());
    for (index, record) in records.into_iter().enumerate() {
        if images.recording.damage == Some(index) {
            spaces.values_mut().for_each(distrust_later_generations);
        }
        match record {
            Record::Clock { ticks, unix_nanos } => readings.push((ticks, Time(unix_nanos))),
            Record::Stream { id, pid, tid, name, time } => {
                source.streams.push(images.stream(id, Owner::Thread(pid, tid))?);
                source.tasks.push(Task { pid, tid, name, ..Task::default() });
                beginnings.push(time);
            }
            Record::CpuStream { id, cpu } => source.streams.push(images.stream(id, Owner::Cpu(cpu))?),
            Record::Code(Code { space, generation, address, source }) => {
                spaces.entry(space).or_default().layers.push(images.layer(address, generation, source));
            }
            Record::Change { space, address, source, earliest, latest } => {
                let layer = images.layer(address, Generation(0), source);
                let changes = &mut spaces.entry(space).or_default().changes;
                // Generations are in one order, so a change of uncertain time would blur every patch made meanwhile.
                if space == SpaceId::KERNEL && earliest < latest {
                    changes.push((
                        earliest,
                        earliest,
                        Layer { bytes: Bytes::Untrusted, range: layer.range.clone(), ..layer },
                    ));
                    changes.push((latest, latest, layer));
                } else {
                    changes.push((earliest, latest, layer));
                }
            }
            Record::Name { space, address, length, name } => source.add_name(space, address, length, name),
            Record::KernelSymbols { image } => match images.recording.image(image) {
                Ok(kallsyms) => source.kernel = KernelSymbols::parse(&kallsyms),
                Err(error) => warn(format_args!("kernel code will have no names: {error}")),
            },
            Record::Task(event) => {
                events.push(event.with_code(|address, code| images.layer(address, Generation(0), code)))
            }
            Record::Tracepoint { name, format } => source.info.tracepoints.push((name, format)),
            Record::AddressFilter { path, offsets } => source.address_filters.push((path, offsets)),
            Record::End { status } => source.info.status = status,
        }
    }
    if !is_whole && source.hardware.is_none() {
        spaces.values_mut().for_each(distrust_later_generations);
    }
    source.clock = Clock::new(readings);
    spaces.into_iter().for_each(|(id, space)| source.memory.add(id, space));
    if is_supervised {
        give_to_threads(&mut source.tasks, events, &beginnings, header.begins_late);
        return Ok(source);
    }
    if source.is_damaged {
        // The kernel's reports of threads were in the log, so some of them are missing.
        let kind = TaskEventKind::Lost;
        events.push(TaskEvent {
            time: Ticks(u64::MAX),
            cpu: u32::MAX,
            pid: Default::default(),
            tid: Default::default(),
            kind,
        });
    }
    tasks::schedule(&mut source, events, true, is_whole)?;
    Ok(source)
}

/// Gives each tracepoint and each new name to the stream that its thread had at the time.
fn give_to_threads(
    tasks: &mut [Task],
    mut events: Vec<TaskEvent<Layer>>,
    beginnings: &[Ticks],
    begins_late: bool,
) {
    let by_tid: BTreeMap<_, _> =
        (0..tasks.len()).map(|task| ((tasks[task].tid, beginnings[task]), task)).collect();
    events.sort_by_key(|event| event.time);
    let opened = beginnings.iter().min().copied().unwrap_or_default();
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
fn distrust_later_generations(space: &mut SpaceDraft) {
    let latest = space.layers.iter().map(|layer| layer.generation).max().unwrap_or_default();
    space.layers.push(Layer::new(
        Address(0),
        u64::MAX,
        Generation(latest.0.saturating_add(1)),
        Bytes::Untrusted,
    ));
}

struct Images {
    recording: Arc<Recording>,
    opened: FxHashMap<ImageId, Arc<Image>>,
    is_whole: bool,
}

impl Images {
    fn layer(&mut self, address: Address, generation: Generation, source: CodeSource) -> Layer {
        let length = source.length();
        let bytes = match source {
            CodeSource::Image { image, offset, path, .. } => {
                Bytes::File { image: self.open(image), offset, path }
            }
            CodeSource::Patch(bytes) => Bytes::Patch(bytes),
            CodeSource::Generated(bytes) => Bytes::Generated(bytes),
            CodeSource::Unknown { .. } => Bytes::Untrusted,
        };
        Layer::new(address, length, generation, bytes)
    }

    fn stream(&self, id: StreamId, owner: Owner) -> anyhow::Result<Stream> {
        let (recording, is_whole) = (Arc::clone(&self.recording), self.is_whole);
        Ok(Stream::new(owner, recording.stream(id)?.stored_length, move || parts(&recording, id, is_whole)))
    }

    fn open(&mut self, id: ImageId) -> Arc<Image> {
        let recording = Arc::clone(&self.recording);
        let new = || Image::new(move || Ok((recording.image_path(id), Arc::new(recording.image(id)?))));
        Arc::clone(self.opened.entry(id).or_insert_with(new))
    }
}

fn parts(recording: &Recording, id: StreamId, is_whole: bool) -> anyhow::Result<Parts> {
    let mut items = recording.stream(id)?.peekable();
    // A recorder that was stopped may have written half a frame, which is no damage.
    let items = std::iter::from_fn(move || {
        items
            .next()
            .filter(|item| is_whole || !matches!(item, Ok(StreamItem::Damage)) || items.peek().is_some())
    });
    Ok(Box::new(items.map(|item| {
        Ok(match item? {
            StreamItem::Slice(stored) => Part { slice: stored.try_unpack()?, weight: stored.stored_length() },
            StreamItem::Damage => Part { slice: None, weight: 0 },
        })
    })))
}
