//! A folder that ptrec wrote.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use ptrec_raw::{Address, Code, CodeSource, ImageId, Record, Recording, SpaceId, StreamId, StreamItem, View};
use ptrec_trace::{Info, Time};
use rustc_hash::FxHashMap;

use super::{Clock, Part, Parts, Source, Stream};
use crate::memory::{Bytes, Image, KernelSymbols, Layer, SpaceDraft};
use crate::warn;

pub fn open(folder: &Path) -> anyhow::Result<Source> {
    let mut recording = Recording::open(folder)?;
    let (records, header) = (std::mem::take(&mut recording.records), recording.header.clone());
    let mut source = Source {
        info: Info { engine: header.engine, command: header.command, facts: header.facts, ..Info::default() },
        cpu: header.cpu,
        hardware: header.hardware,
        has_end_events: true,
        is_damaged: recording.damage.is_some_and(|before| before < records.len()),
        ..Source::default()
    };
    if source.is_damaged {
        warn(
            "the recording's log is damaged, so threads may be missing, and code that it described is a gap",
        );
    }
    let mut images = Images { recording: Arc::new(recording), opened: FxHashMap::default() };
    let (mut spaces, mut readings) = (BTreeMap::<SpaceId, SpaceDraft>::new(), Vec::new());
    for (index, record) in records.into_iter().enumerate() {
        if images.recording.damage == Some(index) {
            spaces.values_mut().for_each(distrust_later_views);
        }
        match record {
            Record::Clock { ticks, unix_nanos } => readings.push((ticks, Time(unix_nanos))),
            Record::Stream { id, pid, tid, name } => {
                let recording = Arc::clone(&images.recording);
                let weight = recording.stream(id)?.stored_length;
                source.streams.push(Stream {
                    pid,
                    tid,
                    name,
                    open: Box::new(move || parts(&recording, id)),
                    weight,
                });
            }
            Record::Code(Code { space, view, address, source }) => {
                spaces.entry(space).or_default().layers.push(images.layer(address, view, source));
            }
            Record::Change { space, address, source, earliest, latest } => {
                spaces.entry(space).or_default().changes.push((
                    earliest,
                    latest,
                    images.layer(address, View(0), source),
                ));
            }
            Record::Name { space, address, length, name } => {
                source
                    .names
                    .entry(space)
                    .or_default()
                    .push((address..Address(address.0.saturating_add(length)), name));
            }
            Record::KernelSymbols { image } => match images.recording.image(image) {
                Ok(kallsyms) => source.kernel = KernelSymbols::parse(&kallsyms),
                Err(error) => warn(format_args!("kernel code will have no names: {error}")),
            },
            Record::End { status } => source.info.status = status,
        }
    }
    source.clock = Clock::new(readings);
    spaces.into_iter().for_each(|(id, space)| source.memory.add(id, space));
    Ok(source)
}

/// A lost record may have replaced any code, so what is known so far says nothing about the views to come.
fn distrust_later_views(space: &mut SpaceDraft) {
    let latest = space.layers.iter().map(|layer| layer.view).max().unwrap_or_default();
    space.layers.push(Layer::new(Address(0), u64::MAX, View(latest.0.saturating_add(1)), Bytes::Untrusted));
}

struct Images {
    recording: Arc<Recording>,
    opened: FxHashMap<ImageId, Arc<Image>>,
}

impl Images {
    fn layer(&mut self, address: Address, view: View, source: CodeSource) -> Layer {
        let length = source.length();
        let bytes = match source {
            CodeSource::Image { image, offset, path, .. } => {
                Bytes::File { image: self.open(image), offset, path }
            }
            CodeSource::Patch(bytes) => Bytes::Patch(bytes),
            CodeSource::Generated(bytes) => Bytes::Generated(bytes),
            CodeSource::Unknown { .. } => Bytes::Untrusted,
        };
        Layer::new(address, length, view, bytes)
    }

    fn open(&mut self, id: ImageId) -> Arc<Image> {
        let recording = Arc::clone(&self.recording);
        let new = || Image::new(recording.image_path(id), move || Ok(recording.image(id)?));
        Arc::clone(self.opened.entry(id).or_insert_with(new))
    }
}

fn parts(recording: &Recording, id: StreamId) -> anyhow::Result<Parts> {
    Ok(Box::new(recording.stream(id)?.map(|item| {
        Ok(match item? {
            StreamItem::Slice(stored) => Part { slice: stored.unpack(), weight: stored.stored_length() },
            StreamItem::Damage => Part { slice: None, weight: 0 },
        })
    })))
}
