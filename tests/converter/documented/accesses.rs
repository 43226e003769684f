//! The section "Memory accesses" of `docs/trace-format.md`.

use std::collections::HashMap;
use std::ops::Range;

use super::code::Pass;
use super::values::Values;

pub struct Operand {
    kind: &'static str,
    size: u64,
    extent: &'static str,
    elements: u64,
}

pub struct Access {
    pub kind: &'static str,
    pub address: u64,
    pub size: u64,
}

impl Operand {
    pub fn read(values: &mut Values) -> Self {
        let (kind, size) = (values.choice(&["read", "write", "prefetch", "flush"]), values.uint());
        let extent = values.choice(&["whole", "bounded", "repeated", "masked", "packed", "gathered"]);
        let is_vector = matches!(extent, "masked" | "packed" | "gathered");
        Self { kind, size, extent, elements: if is_vector { values.u8().into() } else { 0 } }
    }

    pub fn word_count(&self) -> usize {
        match self.extent {
            "whole" => 1,
            "gathered" => 1 + self.elements as usize,
            _ => 2,
        }
    }

    pub fn accesses(&self, words: &mut impl Iterator<Item = u64>) -> Vec<Access> {
        let Self { kind, size, extent, elements } = *self;
        let words: Vec<u64> = words.take(self.word_count()).collect();
        let active = |mask: u64| Vec::from_iter((0..elements).filter(|element| mask >> element & 1 == 1));
        let places = match (extent, words.as_slice()) {
            ("whole", &[address]) => vec![(address, size)],
            ("bounded", &[one, other]) => vec![(one.min(other), one.abs_diff(other) + size)],
            ("repeated", &[address, distance]) if distance.cast_signed() < 0 => {
                vec![((address + size).wrapping_add(distance), distance.wrapping_neg())]
            }
            ("repeated", &[address, distance]) => vec![(address, distance)],
            ("masked", &[address, mask]) => (active(mask).chunk_by(|one, next| one + 1 == *next))
                .map(|series| (address.wrapping_add(series[0] * size), series.len() as u64 * size))
                .collect(),
            ("packed", &[address, mask]) => vec![(address, active(mask).len() as u64 * size)],
            _ => active(words[0]).into_iter().map(|element| (words[1 + element as usize], size)).collect(),
        };
        let places = places.into_iter().filter(|(_, size)| *size > 0);
        places.map(|(address, size)| Access { kind, address, size }).collect()
    }
}

/// The site of each of a chunk's words. `words_of` counts those of a block.
fn sites(passes: &[Pass], words_of: impl Fn(usize) -> usize) -> Vec<usize> {
    let (mut of_blocks, mut unused) = (HashMap::<usize, Range<usize>>::new(), 0);
    let turns = passes.iter().flat_map(|pass| (0..pass.times).map(move |_| pass));
    let of_block = |&(block, _): &(usize, bool)| {
        let own = of_blocks.entry(block).or_insert_with(|| unused..unused + words_of(block));
        unused = unused.max(own.end);
        own.clone()
    };
    turns.flat_map(|pass| &pass.edges).flat_map(of_block).collect()
}

pub fn words(values: &mut Values, passes: &[Pass], words_of: impl Fn(usize) -> usize) -> Vec<u64> {
    let sites = sites(passes, words_of);
    let (bases, mut offsets, shapes) =
        (values.list(Values::uint), values.list(Values::int), values.list(Values::u8));
    let mut sum = 0i64;
    for (_, offset) in bases.iter().zip(&mut offsets).filter(|(base, _)| **base == 0) {
        sum = sum.wrapping_add(*offset);
        *offset = sum;
    }
    let (mut words, mut next) = (vec![0u64; sites.len()], 0);
    for (skip, amount) in values.list(Values::uint).into_iter().zip(values.list(Values::int)) {
        words[next + skip as usize] = amount.cast_unsigned();
        next += skip as usize + 1;
    }
    let mut lengths = vec![0; shapes.len()];
    for &site in &sites {
        lengths[site] += usize::from(shapes[site] % 16);
    }
    let mut rest = values.rest();
    let mut columns: Vec<&[u8]> = lengths.iter().map(|length| rest.split_off(..*length).unwrap()).collect();
    assert!(rest.is_empty());

    let (mut latest, mut previous) = (vec![0u64; bases.len()], 0);
    for (&site, word) in sites.iter().zip(&mut words) {
        let base = match bases[site] as usize {
            0 => 0,
            1 => previous,
            base => latest[(site + bases.len() - (base - 2)) % bases.len()],
        };
        *word = word.wrapping_add(base).wrapping_add_signed(offsets[site]);
        let (width, shift) = (usize::from(shapes[site] % 16), shapes[site] / 16);
        if width > 0 {
            let bytes = columns[site].split_off(..width).unwrap();
            let number = bytes.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte));
            *word = word.wrapping_add(number.wrapping_sub(1 << (8 * width - 1)) << shift);
        }
        (latest[site], previous) = (*word, *word);
    }
    words
}

#[track_caller]
pub fn assert_summarizes(summary: &mut Values, accesses: &[Access]) {
    for kind in ["read", "write"] {
        assert_eq!(summary.uint(), accesses.iter().filter(|access| access.kind == kind).count() as u64);
    }
    let (written, others) = (summary.list(Values::u8), summary.list(Values::u8));
    for &Access { kind, address, size } in accesses {
        let bitmap = if kind == "write" { &written } else { &others };
        let last = if size > 64 { address + size - 1 } else { address };
        for bit in (address / 512..=last / 512).map(|granule| granule as usize % 32768) {
            assert_eq!(bitmap[bit / 8] >> (bit % 8) & 1, 1, "{kind} at {address:#x}");
        }
    }
}
