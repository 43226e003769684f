//! Steps over the calls of libc's string functions that differ only because the stack is aligned otherwise.
//!
//! Linux moves a stack by a random multiple of 16 bytes. `strcmp`, `memcpy` and their kin, in libc and in the loader,
//! take another path near the end of a page, and round pointers to whole vectors. So two runs of nearly any program
//! part there, and meet again when the function returns. Such a call is *set aside* if all of this holds:
//!
//! - It is a function of the C library that uses vectors, and calls nothing.
//! - It has rounded a pointer already. Or the branch or address at which the runs part was computed from a pointer's
//!   low bits, and from nothing that the function has loaded.
//! - It goes on to touch a stack whose shift is no multiple of a page. A trace without addresses cannot show that.
//! - Nothing shows that the data differed: both calls touch about as many bytes, and a comparison ends at the same two.

use anyhow::Result;
use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind};
use ptrec_trace::{Access, AccessKind, Flow, InstructionId};
use ptrec_x86::PAGE_SIZE;

use super::frames::{AddressChecker, StackUse};
use crate::Selection;
use crate::code::{Function, decode};
use crate::reports::diverge::code::{Code, StaticInstruction, Token};
use crate::reports::diverge::granularity::Bytes;
use crate::reports::diverge::parting::Kind;
use crate::reports::diverge::stream::Cursor;

const LIBRARIES: [&str; 3] = ["libc.so", "libc-", "ld-"];
/// How glibc's versions of the functions are named in a static program.
const PREFIXES: [&str; 6] = ["__str", "__stp", "__mem", "__rawmem", "__wcs", "__wmem"];
/// Another alignment can cost a turn or two of a loop over four vectors of two buffers, and more at each page's end.
const MOST_EXTRA_BYTES: u64 = 1024;
const SMALLEST_VECTOR: u64 = 16;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Role {
    /// The instruction is not in such a function.
    #[default]
    Outside,
    Plain,
    TestsPointer,
    RoundsPointer,
    /// It reads memory or vectors.
    UsesData,
}

/// An instruction's role, and a bit for each general register that it reads and writes, and for the flags.
#[derive(Clone, Copy, Default)]
struct Usage {
    role: Role,
    reads: u32,
    writes: u32,
}

impl Usage {
    const FLAGS: u32 = 1 << 16;

    fn of(instruction: &Instruction, factory: &mut InstructionInfoFactory) -> Self {
        let flags = |bits: u32| if bits == 0 { 0 } else { Self::FLAGS };
        let (mut reads, mut writes) =
            (flags(instruction.rflags_read()), flags(instruction.rflags_modified()));
        for used in factory.info(instruction).used_registers().iter().filter(|used| used.register().is_gpr())
        {
            let bit = 1 << used.register().full_register().number();
            reads |= if used.access() == OpAccess::Write { 0 } else { bit };
            writes |= if matches!(used.access(), OpAccess::Read | OpAccess::CondRead) { 0 } else { bit };
        }
        Self { role: role(instruction), reads, writes }
    }
}

/// By token.
pub struct StringFunctions(Vec<Usage>);

impl StringFunctions {
    pub fn find(code: &Code, selections: [&Selection; 2]) -> Result<Self> {
        let functions = [selections[0].functions()?, selections[1].functions()?];
        let is_of_libc = |function: &Function| {
            LIBRARIES.iter().any(|name| function.module.starts_with(name))
                || PREFIXES.iter().any(|prefix| function.name.starts_with(prefix))
        };
        let of_libc = functions.map(|all| all.all().iter().map(is_of_libc).collect::<Vec<bool>>());
        let decoded = |known: &StaticInstruction| {
            decode(known.encoding).filter(|_| of_libc[known.side][functions[known.side].of(known.id).index()])
        };
        let mut factory = InstructionInfoFactory::new();
        let mut usages = Vec::new();
        let mut has_vectors = Vec::new();
        for known in code.instructions() {
            let instruction = known.and_then(decoded);
            usages.push(instruction.map(|it| Usage::of(&it, &mut factory)).unwrap_or_default());
            has_vectors.push(instruction.as_ref().is_some_and(uses_vectors));
        }
        // A function may have run its vector code in either run.
        let mut is_kept = vec![false; usages.len()];
        for (side, functions) in functions.iter().enumerate() {
            let instructions =
                || code.tokens(side).iter().zip((0..).map(|id| functions.of(InstructionId(id))));
            let mut is_vector_function = vec![false; functions.all().len()];
            instructions().for_each(|(token, function)| {
                is_vector_function[function.index()] |= has_vectors[token.index()]
            });
            instructions()
                .for_each(|(token, function)| is_kept[token.index()] |= is_vector_function[function.index()]);
        }
        let kept = |(usage, is_kept)| if is_kept { usage } else { Usage::default() };
        Ok(Self(usages.into_iter().zip(is_kept).map(kept).collect()))
    }

    /// Whether alignment can have made the runs part here. The cursor is just past the branch, or at the access.
    pub fn may_part_by_alignment(&self, cursor: &Cursor, kind: Kind, code: &Code) -> bool {
        let is_same_call = |token: &Token| {
            self.0[token.index()].role != Role::Outside
                && !matches!(code.flow(*token), Some(Flow::Call | Flow::IndirectCall | Flow::Return))
        };
        let earlier = || cursor.history().take_while(is_same_call).map(|token| self.0[token.index()]);
        if earlier().any(|usage| usage.role == Role::RoundsPointer) {
            return true;
        }
        // This goes back through the instructions that computed the branch's condition, or the address.
        let parting = if kind == Kind::Path { cursor.latest() } else { cursor.next() };
        let mut needed = parting.map_or(0, |parting| self.0[parting.token.index()].reads);
        let mut has_test = false;
        for usage in earlier() {
            if usage.writes & needed != 0 {
                if usage.role == Role::UsesData {
                    return false;
                }
                has_test |= usage.role == Role::TestsPointer;
                needed = (needed & !usage.writes) | usage.reads;
            }
        }
        has_test
    }

    /// Moves both cursors past the function's return. Returns whether the call can be set aside.
    pub fn step_over(
        &self,
        cursors: &mut [&mut Cursor; 2],
        code: &Code,
        uses: &[StackUse],
        checker: &mut AddressChecker,
    ) -> Result<bool> {
        let mut rests = [Rest::default(), Rest::default()];
        for (side, (cursor, rest)) in cursors.iter_mut().zip(&mut rests).enumerate() {
            loop {
                let Some(&token) = cursor.fill()?.then(|| &cursor.tokens()[0]) else { return Ok(false) };
                let flow = code.flow(token);
                if self.0[token.index()].role == Role::Outside
                    || matches!(flow, Some(Flow::Call | Flow::IndirectCall | Flow::Syscall))
                {
                    return Ok(false);
                }
                let mut words = cursor.words();
                for operand in code.operands(token).iter().filter(|_| uses[token.index()].word.is_none()) {
                    for access in operand.accesses(words) {
                        rest.add(access, checker.layout.is_on_unaligned_stack(side, access.address.0));
                    }
                    words = &words[operand.word_count()..];
                }
                cursor.advance(cursor.length_of(1, code));
                if flow == Some(Flow::Return) {
                    break;
                }
            }
        }
        let [first, second] = rests;
        let mut matches = |first, second| checker.matches([first, second]);
        let end_alike = match (first.last_bytes, second.last_bytes) {
            // Some paths load the two in the other order.
            ([Some(a), Some(b)], [Some(c), Some(d)]) => {
                (matches(a, c) && matches(b, d)) || (matches(a, d) && matches(b, c))
            }
            ([Some(_), Some(_)], _) | (_, [Some(_), Some(_)]) => false,
            _ => true,
        };
        let are_as_long = first.bytes.abs_diff(second.bytes) <= MOST_EXTRA_BYTES + first.bytes / 8;
        Ok(!code.has_addresses || ((first.touches_stack || second.touches_stack) && end_alike && are_as_long))
    }
}

/// What a call touches after the runs have parted, besides its own frame.
#[derive(Default)]
struct Rest {
    touches_stack: bool,
    bytes: u64,
    /// Its last two accesses, where they read one byte. That is how a comparison gets its result.
    last_bytes: [Option<Bytes>; 2],
}

impl Rest {
    fn add(&mut self, access: Access, is_on_stack: bool) {
        self.touches_stack |= is_on_stack;
        self.bytes = self.bytes.saturating_add(access.size);
        let is_byte = access.kind == AccessKind::Read && access.size == 1;
        self.last_bytes = [self.last_bytes[1], is_byte.then(|| Bytes::of(access))];
    }
}

fn uses_vectors(instruction: &Instruction) -> bool {
    let mut registers = (0..instruction.op_count()).map(|index| instruction.op_register(index));
    registers.any(|register| register.is_vector_register() || register.is_k())
}

fn role(instruction: &Instruction) -> Role {
    let touches_memory =
        instruction.mnemonic() != Mnemonic::Lea && instruction.op_kinds().any(|kind| kind == OpKind::Memory);
    if touches_memory || uses_vectors(instruction) {
        return Role::UsesData;
    }
    let Ok(immediate) = instruction.try_immediate(1) else { return Role::Plain };
    let is_alignment = |size: u64| size.is_power_of_two() && (SMALLEST_VECTOR..=PAGE_SIZE).contains(&size);
    let is_pointer = instruction.op0_register().is_gpr64();
    match instruction.mnemonic() {
        Mnemonic::And if is_pointer && is_alignment(immediate.wrapping_neg()) => Role::RoundsPointer,
        Mnemonic::Or if is_pointer && is_alignment(immediate.wrapping_add(1)) => Role::RoundsPointer,
        // The mask is of consecutive bits within a page, as 0xfff or 0xf00 is.
        Mnemonic::And | Mnemonic::Test
            if is_alignment((immediate | immediate.wrapping_sub(1)).wrapping_add(1)) =>
        {
            Role::TestsPointer
        }
        // That leaves only the place in the page.
        Mnemonic::Shl if immediate == u64::from(u32::BITS - PAGE_SIZE.ilog2()) => Role::TestsPointer,
        _ => Role::Plain,
    }
}
