//! The code of every address space, in every generation.

mod image;
mod kernel;
mod layers;

use std::ops::Range;
use std::sync::Arc;

pub use image::{Content, Image, map_file};
pub use kernel::{Entry, KernelSymbols};
pub use layers::Generations;
use layers::Layers;
use ptrec_raw::{Address, Generation, SpaceId, Ticks};
use ptrec_trace::{MachineId, ModuleKind};
use rustc_hash::FxHashMap;

/// The path of user code from a memory dump.
pub const DUMPED: &[u8] = b"[guest-memory]";
/// The path of kernel code that belongs to no module.
pub const KERNEL_GENERATED: &[u8] = b"[kernel-generated]";
/// A space without code.
pub const NOWHERE: SpaceId = SpaceId(u32::MAX - 1);

/// A place in [`Memory::origins`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OriginId(pub u32);

/// What becomes a module of the trace if its code runs.
pub struct Origin {
    pub path: Vec<u8>,
    pub kind: ModuleKind,
    pub machine: MachineId,
    pub bias: u64,
    pub image: Option<Arc<Image>>,
    /// The space whose names apply to code that is in no file.
    pub space: SpaceId,
}

/// Where a layer's bytes are.
#[derive(Clone)]
pub enum Bytes {
    File { image: Arc<Image>, offset: u64, path: Vec<u8> },
    Patch(Vec<u8>),
    Generated(Vec<u8>),
    Untrusted,
}

/// Code that lies over all earlier code, from its generation on.
#[derive(Clone)]
pub struct Layer {
    pub range: Range<Address>,
    pub generation: Generation,
    pub bytes: Bytes,
}

impl Layer {
    pub fn new(address: Address, length: u64, generation: Generation, bytes: Bytes) -> Self {
        Self { range: address..Address(address.0.saturating_add(length)), generation, bytes }
    }

    fn read(&self, address: Address, until: Address) -> Result<&[u8], Absent> {
        let (bytes, offset) = match &self.bytes {
            Bytes::File { image, offset, .. } => (image.content().or(Err(Absent::Missing))?, *offset),
            Bytes::Patch(bytes) | Bytes::Generated(bytes) => (bytes.as_slice(), 0),
            Bytes::Untrusted => return Err(Absent::Untrusted),
        };
        let rest =
            bytes.get(offset.saturating_add(address.0 - self.range.start.0) as usize..).unwrap_or_default();
        let length = rest.len().min((until.0 - address.0) as usize);
        if length == 0 { Err(Absent::Missing) } else { Ok(&rest[..length]) }
    }
}

/// One address space before it is indexed.
#[derive(Default)]
pub struct SpaceDraft {
    /// Among layers of one generation, the last wins.
    pub layers: Vec<Layer>,
    /// Layers that came at some moment from one time to another. They get generations here.
    pub changes: Vec<(Ticks, Ticks, Layer)>,
}

#[derive(Default)]
struct Space {
    layers: Vec<(Layer, OriginId)>,
    index: Layers,
    /// For each generation after the first: when it may have begun, and when it surely had. Both ascend.
    beginnings: Vec<(Ticks, Ticks)>,
}

/// Why there are no bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Absent {
    Missing,
    Untrusted,
}

/// Bytes from an address on, and the generations in which they are there.
pub struct Read<'a> {
    pub code: Result<(&'a [u8], OriginId), Absent>,
    pub generations: Generations,
}

/// A stretch of one generation's code.
pub struct Stretch<'a> {
    pub address: Address,
    pub bytes: &'a [u8],
    /// The file that holds the bytes, and their offset in it.
    pub file: Option<(&'a Image, u64)>,
    /// The generations that have it.
    #[cfg_attr(not(feature = "libipt"), expect(dead_code))]
    pub generations: Generations,
}

/// All code of a recording.
#[derive(Default)]
pub struct Memory {
    spaces: FxHashMap<SpaceId, Space>,
    pub origins: Vec<Origin>,
    origin_ids: FxHashMap<(Vec<u8>, u64, usize, Option<SpaceId>), OriginId>,
}

impl Memory {
    pub fn add(&mut self, id: SpaceId, SpaceDraft { mut layers, mut changes }: SpaceDraft) {
        changes.sort_by_key(|(_, latest, _)| *latest);
        let mut beginnings = Vec::new();
        for ((earliest, latest, layer), generation) in changes.into_iter().zip(1..) {
            beginnings.push((earliest.min(latest), latest));
            layers.push(Layer { generation: Generation(generation), ..layer });
        }
        for generation in (1..beginnings.len()).rev() {
            beginnings[generation - 1].0 = beginnings[generation - 1].0.min(beginnings[generation].0);
        }
        layers.sort_by_key(|layer| layer.generation);

        let is_patch = |layer: &Layer| matches!(layer.bytes, Bytes::Patch(_));
        let bases: Vec<&Layer> = layers.iter().filter(|layer| !is_patch(layer)).collect();
        let patched = (bases.len() < layers.len())
            .then(|| Layers::new(bases.iter().map(|it| (it.range.clone(), it.generation))));
        let beneath =
            |patch: &Layer| Some(bases[patched.as_ref()?.top(patch.range.start, patch.generation).layer?]);
        let origin =
            |layer| self.origin(id, if is_patch(layer) { beneath(layer).unwrap_or(layer) } else { layer });
        let origins: Vec<OriginId> = layers.iter().map(origin).collect();
        let index = Layers::new(layers.iter().map(|layer| (layer.range.clone(), layer.generation)));
        self.spaces
            .insert(id, Space { layers: layers.into_iter().zip(origins).collect(), index, beginnings });
    }

    /// Takes in a guest's code. Gives each of its spaces, in order, with its id here.
    pub fn add_guest(&mut self, guest: Self, machine: MachineId) -> Vec<(SpaceId, SpaceId)> {
        let mut spaces = Vec::from_iter(guest.spaces);
        spaces.sort_by_key(|(id, _)| *id);
        // The host's spaces are numbered upward from 0, so guests' are numbered downward.
        let free = (0..u32::MAX - 1).rev().map(SpaceId).filter(|id| !self.spaces.contains_key(id));
        let ids: Vec<_> = spaces.iter().map(|(id, _)| *id).zip(free).collect();
        let first_origin = self.origins.len() as u32;
        self.origins.extend(guest.origins.into_iter().map(|origin| {
            let space = ids[ids.partition_point(|(old, _)| *old < origin.space)].1;
            Origin { machine, space, ..origin }
        }));
        for ((_, mut space), (_, id)) in spaces.into_iter().zip(&ids) {
            space.layers.iter_mut().for_each(|(_, origin)| origin.0 += first_origin);
            self.spaces.insert(*id, space);
        }
        ids
    }

    /// Where a space has code, and from what. Spaces that agree in this have the same code.
    pub fn layout(&self, space: SpaceId) -> Vec<(Range<Address>, OriginId)> {
        let layers = self.spaces.get(&space).into_iter().flat_map(|space| &space.layers);
        layers.map(|(layer, origin)| (layer.range.clone(), *origin)).collect()
    }

    /// Each file that cannot be read, and why.
    pub fn missing_files(&self) -> std::collections::BTreeMap<&[u8], &anyhow::Error> {
        self.origins
            .iter()
            .filter_map(|it| Some((it.path.as_slice(), it.image.as_ref()?.content().err()?)))
            .collect()
    }

    fn origin(&mut self, space: SpaceId, layer: &Layer) -> OriginId {
        let (path, kind, bias, image): (&[u8], _, _, _) = match (&layer.bytes, space) {
            (Bytes::File { path, image, .. }, SpaceId::KERNEL)
                if path.starts_with(b"[") && image.content().is_ok() =>
            {
                (path, ModuleKind::Kernel, 0, None)
            }
            // A memory dump is no ELF file of the code in it.
            (Bytes::File { path, .. }, _) if path == DUMPED => (path, ModuleKind::Generated, 0, None),
            (Bytes::File { image, offset, path }, _) => {
                (path, ModuleKind::File, layer.range.start.0.wrapping_sub(*offset), Some(image))
            }
            (_, SpaceId::KERNEL) => (KERNEL_GENERATED, ModuleKind::Kernel, 0, None),
            _ => (b"[generated]", ModuleKind::Generated, 0, None),
        };
        let key = (
            path.to_vec(),
            bias,
            image.map_or(0, |it| Arc::as_ptr(it).addr()),
            image.is_none().then_some(space),
        );
        *self.origin_ids.entry(key).or_insert_with(|| {
            let (path, machine, image) = (path.to_vec(), MachineId(0), image.cloned());
            self.origins.push(Origin { path, kind, machine, bias, image, space });
            OriginId(self.origins.len() as u32 - 1)
        })
    }

    pub fn read(&self, space: SpaceId, generation: Generation, address: Address) -> Read<'_> {
        let Some(space) = self.spaces.get(&space) else {
            return Read { code: Err(Absent::Missing), generations: Generations::ALL };
        };
        let top = space.index.top(address, generation);
        let layer = top.layer.map(|layer| &space.layers[layer]).ok_or(Absent::Missing);
        let code = layer.and_then(|(layer, origin)| Ok((layer.read(address, top.until)?, *origin)));
        Read { code, generations: top.generations }
    }

    /// Fills `buffer` from `address` on as far as there is code, and gives that part and its generations.
    pub fn copy<'b>(
        &self,
        space: SpaceId,
        generation: Generation,
        address: Address,
        buffer: &'b mut [u8],
    ) -> (&'b [u8], Generations) {
        let (mut filled, mut generations) = (0, Generations::ALL);
        while filled < buffer.len() {
            let read = self.read(space, generation, address.plus(filled as u64));
            generations = generations.and(read.generations);
            let Ok((bytes, _)) = read.code else { break };
            let length = bytes.len().min(buffer.len() - filled);
            buffer[filled..][..length].copy_from_slice(&bytes[..length]);
            filled += length;
        }
        (&buffer[..filled], generations)
    }

    /// The module at an address, even if its bytes cannot be read.
    pub fn origin_at(&self, space: SpaceId, generation: Generation, address: Address) -> Option<OriginId> {
        let space = self.spaces.get(&space)?;
        Some(space.layers[space.index.top(address, generation).layer?].1)
    }

    /// Whether a space's generations begin at times, and not at events in the streams.
    pub fn is_timed(&self, space: SpaceId) -> bool {
        self.spaces.get(&space).is_some_and(|space| !space.beginnings.is_empty())
    }

    /// The generations that a timed space may have had from one time to another.
    pub fn generations_during(&self, space: SpaceId, from: Ticks, to: Ticks) -> Generations {
        let beginnings = self.spaces.get(&space).map_or(&[][..], |space| &space.beginnings);
        let first = Generation(beginnings.partition_point(|it| it.1 <= from) as u32);
        Generations { first, last: first.max(Generation(beginnings.partition_point(|it| it.0 <= to) as u32)) }
    }

    /// All code of one generation, in order of address.
    pub fn stretches(&self, space: SpaceId, generation: Generation) -> impl Iterator<Item = Stretch<'_>> {
        self.spaces.get(&space).into_iter().flat_map(move |space| {
            space.index.visible(generation).filter_map(|(address, top)| {
                let layer = &space.layers[top.layer?].0;
                let file = match &layer.bytes {
                    Bytes::File { image, offset, .. } => {
                        Some((&**image, offset.wrapping_add(address.0 - layer.range.start.0)))
                    }
                    _ => None,
                };
                Some(Stretch {
                    address,
                    bytes: layer.read(address, top.until).ok()?,
                    file,
                    generations: top.generations,
                })
            })
        })
    }
}
