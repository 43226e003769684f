//! The point at which two sides part.

use ptrec_trace::operand::MemoryOperand;
use ptrec_trace::{Access, Flow};

use super::code::{Code, Token};
use super::stream::{Cursor, Located, Position};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Path,
    Address,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Path => "path",
            Self::Address => "address",
        }
    }
}

/// What one side did there.
pub enum Deed {
    /// Its next instruction was this one.
    GoesTo(Position),
    /// It ran an instruction that the other side did not, and no common branch led there.
    Runs,
    Touches(Vec<Access>),
    TakesSignal,
    /// The call, the thread or the selected part of it was over.
    Ends,
    /// The run has no such thread.
    IsAbsent,
}

pub struct Side {
    /// `None` if this side ran no instruction at all.
    pub position: Option<Position>,
    pub deed: Deed,
}

pub struct Parting {
    pub kind: Kind,
    pub sides: [Side; 2],
}

impl Parting {
    /// The cursors stand at the first tokens that differ. What matters to people is the branch that chose between them.
    pub fn of_paths(cursors: &mut [&mut Cursor; 2], code: &Code) -> anyhow::Result<Self> {
        let [first, second] = cursors.each_ref().map(|cursor| cursor.next());
        if first.zip(second).is_some_and(|(first, second)| first.token.index() == second.token.index()) {
            // It is one branch, taken on one side only.
            for cursor in &mut *cursors {
                cursor.advance(cursor.length_of(1, code));
                cursor.fill()?;
            }
        }
        let follows_branch = cursors.iter().all(|cursor| {
            cursor.latest().and_then(|it| code.flow(it.token)).is_some_and(|flow| flow != Flow::Next)
                && cursor.next().is_none_or(|next| !next.resumes)
        });
        let side = |cursor: &&mut Cursor| {
            let latest = cursor.latest().and_then(|it| it.position);
            let (position, deed) = match cursor.next() {
                Some(Located { position: Some(next), .. }) if follows_branch => (latest, Deed::GoesTo(next)),
                Some(Located { position: Some(next), .. }) => (Some(next), Deed::Runs),
                Some(next) if next.token == Token::SIGNAL => (latest, Deed::TakesSignal),
                _ => (latest, Deed::Ends),
            };
            Side { position, deed }
        };
        Ok(Self { kind: Kind::Path, sides: cursors.each_ref().map(side) })
    }

    /// The cursors stand at an instruction whose operand differs. `word` is the index of its first among their words.
    fn of_addresses(cursors: &[&mut Cursor; 2], operand: MemoryOperand, word: usize) -> Self {
        let side = |cursor: &&mut Cursor| Side {
            position: cursor.next().and_then(|it| it.position),
            deed: Deed::Touches(operand.accesses(&cursor.words()[word..]).collect()),
        };
        Self { kind: Kind::Address, sides: cursors.each_ref().map(side) }
    }
}

/// An operand that differs, within a slice of two cursors.
#[derive(Clone, Copy)]
pub struct DifferingOperand {
    /// The indexes of its instruction's token, and of its own first word.
    pub token: usize,
    pub word: usize,
    pub operand: MemoryOperand,
}

impl DifferingOperand {
    /// Moves the cursors to its instruction.
    pub fn into_parting(self, cursors: &mut [&mut Cursor; 2], code: &Code) -> Parting {
        let before = cursors[0].length_of(self.token, code);
        cursors.iter_mut().for_each(|cursor| cursor.advance(before));
        Parting::of_addresses(cursors, self.operand, self.word - before.words)
    }
}

/// The first operand of these instructions that `differs`, which gets the indexes of its token and of its first word.
#[inline]
pub fn find_operand(
    code: &Code,
    tokens: &[Token],
    mut differs: impl FnMut(usize, MemoryOperand, usize) -> bool,
) -> Option<DifferingOperand> {
    let mut word = 0;
    for (index, &token) in tokens.iter().enumerate() {
        for &operand in code.operands(token) {
            if differs(index, operand, word) {
                return Some(DifferingOperand { token: index, word, operand });
            }
            word += operand.word_count();
        }
    }
    None
}
