//! Shortens the stack of a thread that recursed until it overflowed.

use ptrec_cli::{counted, grouped};

/// The most frames that one turn of a recursion may have.
const LONGEST_CYCLE: usize = 32;
/// A cycle is shown in full unless folding it saves at least this many frames.
const LEAST_SAVING: usize = 8;
/// Of a stack that is still long, these many lines are kept at each end.
const INNERMOST_LINES: usize = 60;
const OUTERMOST_LINES: usize = 20;

/// The frames to show. `left_out` makes the line that stands for others from its text.
pub fn fold<Frame: Clone + PartialEq>(
    mut frames: &[Frame],
    left_out: impl Fn(String) -> Frame,
) -> Vec<Frame> {
    // Each line, with the number of frames that it stands for.
    let mut lines: Vec<(Frame, usize)> = Vec::new();
    while !frames.is_empty() {
        let (length, repeats) = leading_cycle(frames).unwrap_or((1, 0));
        lines.extend(frames[..length].iter().map(|frame| (frame.clone(), 1)));
        if repeats > 0 {
            let cycle = if length == 1 { "the frame".to_owned() } else { format!("the {length} frames") };
            let text = format!("... {cycle} above, {}", counted(repeats as u64, "more time"));
            lines.push((left_out(text), length * repeats));
        }
        frames = &frames[length * (1 + repeats)..];
    }
    if lines.len() > INNERMOST_LINES + OUTERMOST_LINES + LEAST_SAVING {
        let middle = INNERMOST_LINES..lines.len() - OUTERMOST_LINES;
        let count: usize = lines[middle.clone()].iter().map(|(_, count)| count).sum();
        let text = format!("... {} more frames; --top 0 shows all", grouped(count as u64));
        lines.splice(middle, [(left_out(text), count)]);
    }
    lines.into_iter().map(|(line, _)| line).collect()
}

/// The length of the shortest cycle that begins the frames, and how often it then repeats.
fn leading_cycle<Frame: PartialEq>(frames: &[Frame]) -> Option<(usize, usize)> {
    (1..=LONGEST_CYCLE.min(frames.len() / 2)).find_map(|length| {
        let (cycle, rest) = frames.split_at(length);
        let repeats = rest.chunks(length).take_while(|turn| *turn == cycle).count();
        (length * repeats >= LEAST_SAVING).then_some((length, repeats))
    })
}
