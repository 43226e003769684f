//! Chooses a site's prediction from its samples.
//!
//! Each candidate for the base is given the offset and the column that suit it best, and the one wins that would take
//! the fewest bits. The costs here are estimates of what zstd leaves, with a little added for the time that it takes.

use super::samples::{CANDIDATES, MOST_SAMPLES, SiteSamples};
use crate::stored::addresses::{LARGEST_SHIFT, Prediction, Site};

/// The bits of a correction, beyond those of its amount.
const CORRECTION_COST: u32 = 24;
/// The bits of each byte in a column, even if it is the same every time.
const COLUMN_BYTE_COST: u32 = 1;
/// The bits of a number that is not the usual one, beyond those of its size. One that came before has only these.
const UNUSUAL_COST: u32 = 4;
/// An offset below this takes few bytes.
const NEAR: u64 = 4096;

pub(super) fn prediction(seen: SiteSamples) -> Prediction {
    let constant = |candidate: usize| {
        let offset = seen.samples[0][candidate];
        let base = seen.candidates[candidate];
        let holds = seen.samples.iter().all(|sample| sample[candidate] == offset);
        holds.then_some(Prediction { base, offset, width: 0, shift: 0 })
    };
    // A constant is the quickest to write and read. But a single sample fits any base, and a near one saves space.
    let is_near = |it: &Prediction| it.offset.cast_signed().unsigned_abs() < NEAR;
    let near = (seen.samples.len() == 1).then(|| (0..CANDIDATES).filter_map(constant).find(is_near));
    if let Some(prediction) = near.flatten().or_else(|| (0..CANDIDATES).find_map(constant)) {
        return prediction;
    }
    let mut distances = [0; MOST_SAMPLES];
    let fitted = (0..CANDIDATES).map(|candidate| {
        for (distance, sample) in distances.iter_mut().zip(seen.samples) {
            *distance = sample[candidate];
        }
        fit(seen.candidates[candidate], &distances[..seen.samples.len()])
    });
    fitted.min_by_key(|(cost, _)| *cost).map(|(_, prediction)| prediction).unwrap_or_default()
}

/// The best prediction for these distances from a base, and its cost.
fn fit(base: Site, distances: &[u64]) -> (u32, Prediction) {
    let offset = majority(distances);
    let varying = distances.iter().fold(0, |bits, distance| bits | distance.wrapping_sub(offset));
    // Few samples may be aligned by chance.
    let shift =
        varying.trailing_zeros().min(if distances.len() < 8 { 0 } else { 3 }).min(LARGEST_SHIFT.into());
    // How many samples need a column of each width.
    let mut needs = [0; 9];
    let mut cost = 0;
    for (index, distance) in distances.iter().enumerate() {
        let number = distance.wrapping_sub(offset).cast_signed() >> shift;
        let bits = if number == 0 { 0 } else { 65 - (number ^ (number >> 63)).leading_zeros() };
        needs[bits.div_ceil(8) as usize] += 1;
        if bits > 0 {
            cost += UNUSUAL_COST + if distances[..index].contains(distance) { 0 } else { bits };
        }
    }
    let mut corrected = distances.len() as u32;
    let costs = needs.into_iter().zip(0..).map(|(need, width)| {
        corrected -= need;
        (corrected * CORRECTION_COST + distances.len() as u32 * width * COLUMN_BYTE_COST, width as u8)
    });
    let (column_cost, width) = costs.min().unwrap_or_default();
    let shift = if width == 0 || width == 8 { 0 } else { shift as u8 };
    (cost + column_cost, Prediction { base, offset, width, shift })
}

/// The value that more than half are, if there is one, and else any of them. This is Boyer and Moore's vote.
fn majority(values: &[u64]) -> u64 {
    let vote = |(leader, lead): (u64, u32), &value: &u64| match lead {
        0 => (value, 1),
        _ if value == leader => (leader, lead + 1),
        _ => (leader, lead - 1),
    };
    values.iter().fold((0, 0), vote).0
}
