//! A chunk's markers section. It lies apart from the runs, so that markers can be read without the instructions.

use ptrec_raw::stored::Stored;
use serde::Serialize;

use super::v1;
use crate::error::{Parsed, require};
use crate::section::{Kind, Section, take_list};
use crate::{ChunkInfo, Marker, Time};

/// A chunk's markers. Positions and times are relative to the marker before, or to the chunk's start.
#[derive(Default, Serialize)]
pub(crate) struct Markers {
    pub positions: Vec<u64>,
    pub times: Vec<u64>,
    pub kinds: Vec<v1::MarkerKind>,
}

impl Markers {
    pub fn read(section: &Section) -> Parsed<Self> {
        let content = section.content(Kind::MARKERS)?;
        let most = section.most_entries();
        let rest = &mut content.as_slice();
        Ok(Self {
            positions: take_list(rest, most)?,
            times: take_list(rest, most)?,
            kinds: take_list(rest, most)?,
        })
    }

    /// Makes positions and times absolute.
    pub fn resolve(self, chunk: &ChunkInfo) -> Parsed<Vec<Marker>> {
        const OUTSIDE: &str = "a marker lies outside its chunk";
        require(self.positions.len() == self.kinds.len() && self.times.len() == self.kinds.len(), OUTSIDE)?;
        let (mut position, mut time) = (chunk.first_instruction, chunk.start.time);
        let mut markers = Vec::with_capacity(self.kinds.len());
        for ((distance, delay), kind) in self.positions.into_iter().zip(self.times).zip(self.kinds) {
            position = position.checked_add(distance).filter(|at| *at <= chunk.range().end).ok_or(OUTSIDE)?;
            time = Time(time.0.checked_add(delay).ok_or(OUTSIDE)?);
            markers.push(Marker { position, time, kind: kind.load() });
        }
        Ok(markers)
    }
}
