//! Whether to spin before sleeping, while waiting for another thread.
//!
//! Spinning saves a slow wake-up when the other thread has a CPU of its own. When the two share one, it only holds up
//! the thread that is waited for. We cannot see which is the case, so we go by results: after a few spins in a row
//! that were in vain, we sleep at once for a number of waits, and then try spinning again.

use std::cell::Cell;

/// Spinning stops when this many spins in a row were in vain. With fewer, a few slow answers would stop it.
const FAILURES_BEFORE_PAUSE: u32 = 4;
/// Spinning resumes after this many waits. More would waste less on a busy machine, and notice later that it is idle.
const WAITS_IN_PAUSE: u32 = 48;

#[derive(Clone, Copy)]
enum State {
    Spinning { failures: u32 },
    Paused { waits_left: u32 },
}

const FRESH: State = State::Spinning { failures: 0 };

pub struct SpinPolicy(Cell<State>);

impl Default for SpinPolicy {
    fn default() -> Self {
        Self(Cell::new(FRESH))
    }
}

impl SpinPolicy {
    pub fn should_spin(&self) -> bool {
        matches!(self.0.get(), State::Spinning { .. })
    }

    /// Counts one wait. `was_short` says whether it ended before the spinning did.
    pub fn note(&self, was_short: bool) {
        self.0.set(match self.0.get() {
            State::Paused { waits_left: 1 } => FRESH,
            State::Paused { waits_left } => State::Paused { waits_left: waits_left - 1 },
            State::Spinning { .. } if was_short => FRESH,
            State::Spinning { failures } if failures + 1 == FAILURES_BEFORE_PAUSE => {
                State::Paused { waits_left: WAITS_IN_PAUSE }
            }
            State::Spinning { failures } => State::Spinning { failures: failures + 1 },
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_failures_in_a_row_pause_the_spinning() {
        let policy = SpinPolicy::default();
        for was_short in [false, false, false, true, false, false, false] {
            policy.note(was_short);
            assert!(policy.should_spin());
        }
        policy.note(false);
        for _ in 0..WAITS_IN_PAUSE {
            assert!(!policy.should_spin());
            policy.note(false);
        }
        assert!(policy.should_spin());
    }
}
