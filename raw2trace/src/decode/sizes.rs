//! How many instructions a path's passes have.

use std::ops::Range;

use ptrec_trace::RunId;

use super::path::DecodedPath;

/// There is a sum for every so many passes.
const STRIDE: usize = 128;

/// A number of instructions, and how many of them are the kernel's.
#[derive(Clone, Copy, Default)]
pub struct Size {
    pub all: u64,
    pub kernel: u64,
}

/// Running sums, which are made in parallel so that the stage that numbers instructions need not read every pass.
#[derive(Default)]
pub struct PathSizes {
    /// For each run, the kernel's instructions above all of them, in 32 bits each. So one addition serves both.
    runs: Vec<u64>,
    /// Entry `n` is for the first `n * STRIDE` passes.
    sums: Vec<Size>,
}

impl PathSizes {
    pub fn of(path: &DecodedPath) -> Self {
        let blocks = Vec::from_iter(path.blocks.iter().map(|block| {
            let instructions = u64::from(block.shape.instructions);
            instructions | (instructions * u64::from(block.address.is_kernel())) << u32::BITS
        }));
        let of_run = |run| path.runs.get(run).iter().map(|edge| blocks[edge.block()]).sum();
        let mut sizes = Self { runs: path.runs.ids().map(of_run).collect(), sums: vec![Size::default()] };
        let mut sum = Size::default();
        for passes in path.passes.as_chunks::<STRIDE>().0 {
            sum = sizes.add(sum, passes);
            sizes.sums.push(sum);
        }
        sizes
    }

    /// The size of a range of `passes`, which are all those of the path. Each counts once, even if it stands for more.
    pub fn of_passes(&self, passes: &[RunId], range: Range<usize>) -> Size {
        if range.len() <= STRIDE {
            return self.add(Size::default(), &passes[range]);
        }
        let before = |end: usize| self.add(self.sums[end / STRIDE], &passes[end / STRIDE * STRIDE..end]);
        let (start, end) = (before(range.start), before(range.end));
        Size { all: end.all - start.all, kernel: end.kernel - start.kernel }
    }

    /// Takes at most [`STRIDE`] passes, so that the halves of their sum cannot overflow.
    #[inline]
    fn add(&self, size: Size, passes: &[RunId]) -> Size {
        let sum: u64 = passes.iter().map(|run| self.runs[run.index()]).sum();
        Size { all: size.all + u64::from(sum as u32), kernel: size.kernel + (sum >> u32::BITS) }
    }
}
