//! The branch predictor. Its three parts share nothing.
//!
//! It knows a branch by its offset in its file, and a target by its offset in its page. So address randomisation changes
//! no prediction.

use ptrec_trace::Address;

/// 2^64 divided by the golden ratio. The top bits of a product with it depend on all bits of the other factor.
const HASH_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// A hash of where a branch is.
#[derive(Clone, Copy)]
pub struct BranchKey(u16);

impl BranchKey {
    pub fn new(offset_in_file: u64) -> Self {
        Self(((offset_in_file ^ offset_in_file >> 13).wrapping_mul(HASH_MULTIPLIER) >> 48) as u16)
    }
}

/// A conditional branch, and which way it went.
#[derive(Clone, Copy)]
pub struct Outcome {
    key: BranchKey,
    is_taken: bool,
    /// 1 if it was taken, and else -1.
    direction: i8,
}

impl Outcome {
    pub fn new(key: BranchKey, is_taken: bool) -> Self {
        Self { key, is_taken, direction: if is_taken { 1 } else { -1 } }
    }
}

const WEIGHTS: usize = 1 << 16;
/// How many of the latest outcomes choose the second weight. The third is chosen by 32.
const SHORT_HISTORY: u32 = 12;
/// Weights are trained until their sum is right by more than this.
const CONFIDENCE: i32 = 2;

/// A hashed perceptron. It adds three weights: one for the branch, one for the branch after the latest few outcomes of
/// all conditional branches, and one after many. If the sum is positive, it predicts that the branch is taken.
pub struct DirectionPredictor {
    weights: Box<[[i8; WEIGHTS]; 3]>,
    history: u32,
}

impl DirectionPredictor {
    pub fn new() -> Self {
        Self { weights: Box::new([[0; WEIGHTS]; 3]), history: 0 }
    }

    /// Predicts branches and learns from them. `mispredicted` is told the positions of those that it got wrong.
    #[inline(always)]
    pub fn run(&mut self, outcomes: &[Outcome], mut mispredicted: impl FnMut(usize)) {
        let [own, short, long] = &mut *self.weights;
        let mut history = self.history;
        for (position, &Outcome { key: BranchKey(key), is_taken, direction }) in outcomes.iter().enumerate() {
            let key = u32::from(key);
            let long_hash = history.wrapping_mul((HASH_MULTIPLIER >> 32) as u32) >> 16;
            let weights = [
                &mut own[key as usize],
                &mut short[(key ^ history & ((1 << SHORT_HISTORY) - 1)) as usize],
                &mut long[(key ^ long_hash) as usize],
            ];
            history = history.wrapping_mul(2) + u32::from(is_taken);
            let sum = i32::from(*weights[0]) + i32::from(*weights[1]) + i32::from(*weights[2]);
            if sum * i32::from(direction) <= CONFIDENCE {
                for weight in weights {
                    *weight = weight.saturating_add(direction);
                }
                if (sum > 0) != is_taken {
                    mispredicted(position);
                }
            }
        }
        self.history = history;
    }
}

const TARGET_BITS: u32 = 12;
const PAGE_SIZE: u64 = 4096;

/// For indirect jumps and calls. It predicts where the branch went after the same four indirect branches and targets,
/// and failing that where it went last.
pub struct TargetPredictor {
    last: Box<[Address; 1 << TARGET_BITS]>,
    /// Each with the hash of the branch and path that it is for.
    by_path: Box<[(u64, Address); 1 << TARGET_BITS]>,
    /// 16 bits for each of the latest four.
    path: u64,
}

impl TargetPredictor {
    pub fn new() -> Self {
        let nowhere = Address(0);
        Self {
            last: Box::new([nowhere; 1 << TARGET_BITS]),
            by_path: Box::new([(0, nowhere); 1 << TARGET_BITS]),
            path: 0,
        }
    }

    /// Says whether it predicted the target, and learns it.
    #[inline]
    pub fn predicts(&mut self, BranchKey(key): BranchKey, target: Address) -> bool {
        let hash = (self.path.wrapping_mul(HASH_MULTIPLIER).rotate_left(32) ^ u64::from(key))
            .wrapping_mul(HASH_MULTIPLIER);
        let entry = &mut self.by_path[(hash >> (u64::BITS - TARGET_BITS)) as usize];
        let last = std::mem::replace(&mut self.last[usize::from(key >> (u16::BITS - TARGET_BITS))], target);
        let is_right = target == if entry.0 == hash { entry.1 } else { last };
        // A branch with one target needs no entries.
        if !is_right {
            *entry = (hash, target);
        }
        self.path = self.path << 16 | (target.0 % PAGE_SIZE) ^ u64::from(key);
        is_right
    }
}

pub const RETURN_STACK_DEPTH: usize = 32;

/// A ring, in which a deep call overwrites the outermost.
#[derive(Default)]
pub struct ReturnStack {
    addresses: [u64; RETURN_STACK_DEPTH],
    top: usize,
}

impl ReturnStack {
    #[inline]
    pub fn push(&mut self, address: Address) {
        self.top = self.top.wrapping_add(1);
        self.addresses[self.top % RETURN_STACK_DEPTH] = address.0;
    }

    #[inline]
    pub fn pop(&mut self) -> Address {
        let address = self.addresses[self.top % RETURN_STACK_DEPTH];
        self.top = self.top.wrapping_sub(1);
        Address(address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ROUNDS: usize = 100_000;

    /// The mispredictions of a branch in a loop, and of the loop's own branch.
    fn mispredictions(mut outcome: impl FnMut(usize) -> bool) -> [usize; 2] {
        let round = |round| [(0x1010, outcome(round)), (0x1020, true)];
        let outcomes =
            (0..ROUNDS).flat_map(round).map(|(at, is_taken)| Outcome::new(BranchKey::new(at), is_taken));
        let mut counts = [0; 2];
        DirectionPredictor::new().run(&outcomes.collect::<Vec<_>>(), |position| counts[position % 2] += 1);
        counts
    }

    #[test]
    fn it_learns_a_pattern_and_not_a_coin() {
        let mut random = fastrand::Rng::with_seed(1);
        let pattern: Vec<bool> = (0..50).map(|_| random.bool()).collect();
        for period in [2, 3, 7, 16] {
            assert!(mispredictions(|round| round % period == 0)[0] < 100, "{period}");
        }
        assert!(mispredictions(|round| pattern[round % pattern.len()])[0] < 200);
        let [coin, of_loop] = mispredictions(|_| random.bool());
        assert!((49_000..51_000).contains(&coin) && of_loop < 100, "{coin}, {of_loop}");
    }

    #[test]
    fn it_learns_targets_that_take_turns() {
        let mut random = fastrand::Rng::with_seed(1);
        let wrong = |target: &mut dyn FnMut(usize) -> u64| {
            let mut predictor = TargetPredictor::new();
            let key = BranchKey::new(0x1000);
            (0..ROUNDS).filter(|&it| !predictor.predicts(key, Address(0x2000 + 16 * target(it)))).count()
        };
        assert!(wrong(&mut |round| [0, 1, 0, 2, 2, 3][round % 6]) < 20);
        assert!((74_000..76_000).contains(&wrong(&mut |_| random.u64(0..4))));
    }
}
