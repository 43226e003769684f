//! Limits that both file formats share, so that a small file cannot ask for much memory.

/// The most threads that a recording or trace may have. A conversion holds the state of every thread.
pub const MOST_THREADS: usize = 1_000_000;

/// The longest file of code that a recording may have a copy of.
pub const LARGEST_IMAGE: u64 = 8 << 30;

/// A table is at most this many times as long as its stored form.
pub const LARGEST_EXPANSION: usize = 64;

/// The magic number of a zstd frame that decoders skip. Its length follows, and then that many bytes.
pub(crate) const SKIPPABLE_FRAME: u32 = 0x184d_2a50;

/// Pads zstd data with a frame that decoders skip, until it may expand to `length`. Real tables seldom need it.
pub fn pad_for_expansion(compressed: &mut Vec<u8>, length: usize) {
    let lacking = length.div_ceil(LARGEST_EXPANSION).saturating_sub(compressed.len());
    if lacking > 0 {
        compressed.extend([SKIPPABLE_FRAME, lacking as u32].map(u32::to_le_bytes).as_flattened());
        compressed.resize(compressed.len() + lacking, 0);
    }
}
