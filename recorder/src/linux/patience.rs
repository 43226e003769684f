//! Whether to spin while waiting for another thread.

use std::cell::Cell;

const FAILURES: i32 = 4;
const ABSTENTIONS: i32 = 48;

/// Spinning saves a slow wake-up when the other thread has a CPU, and only holds that thread up when it needs ours.
#[derive(Default)]
pub struct Patience {
    /// Counts failures in a row up from zero, and waits without spinning up to zero.
    score: Cell<i32>,
}

impl Patience {
    pub fn should_spin(&self) -> bool {
        self.score.get() >= 0
    }

    /// Takes in a wait. `was_short` says whether spinning was, or would have been, enough.
    pub fn note(&self, was_short: bool) {
        self.score.set(match self.score.get() {
            score @ ..0 => score + 1,
            _ if was_short => 0,
            score if score + 1 == FAILURES => -ABSTENTIONS,
            score => score + 1,
        });
    }
}
