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

use anyhow::Result;
use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind};
use ptrec_trace::{Flow, InstructionId};
use ptrec_x86::PAGE_SIZE;

use super::frames::StackUse;
use super::layout::Layout;
use crate::Selection;
use crate::code::{Function, decode};
use crate::reports::diverge::code::{Code, StaticInstruction, Token};
use crate::reports::diverge::parting::Kind;
use crate::reports::diverge::stream::Cursor;

const LIBRARIES: [&str; 3] = ["libc.so", "libc-", "ld-"];
/// How glibc's versions of the functions are named in a static program.
const PREFIXES: [&str; 6] = ["__str", "__stp", "__mem", "__rawmem", "__wcs", "__wmem"];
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
        layout: &Layout,
    ) -> Result<bool> {
        let mut touches_stack = !code.has_addresses;
        for (side, cursor) in cursors.iter_mut().enumerate() {
            loop {
                let Some(&token) = cursor.fill()?.then(|| &cursor.tokens()[0]) else { return Ok(false) };
                let flow = code.flow(token);
                if self.0[token.index()].role == Role::Outside
                    || matches!(flow, Some(Flow::Call | Flow::IndirectCall | Flow::Syscall))
                {
                    return Ok(false);
                }
                let length = cursor.length_of(1, code);
                touches_stack |= uses[token.index()].word.is_none()
                    && cursor.words()[..length.words]
                        .iter()
                        .any(|word| layout.is_on_unaligned_stack(side, *word));
                cursor.advance(length);
                if flow == Some(Flow::Return) {
                    break;
                }
            }
        }
        Ok(touches_stack)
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
