//! Numbers for instructions that are the same in every run and process, wherever the code was loaded.
//!
//! Two instructions are the same if they have the same bytes at the same offset of the same file. A path then becomes
//! a plain array of numbers, which does not depend on how a trace cut it into blocks, and two paths compare as slices.

use anyhow::Result;
use iced_x86::{Mnemonic, Register};
use ptrec_trace::operand::MemoryOperand;
use ptrec_trace::{Encoding, Flow, InstructionId, Module, ModuleId, ModuleKind};
use ptrec_x86::PAGE_SIZE;
use rustc_hash::FxHashMap;

use crate::Selection;
use crate::code::{Image, decode};

/// Linux and the psABI keep every stack aligned to this.
const STACK_ALIGNMENT: u64 = 16;

/// One element of a path: an instruction that ran, or a *boundary*, such as the end of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token(u32);

impl Token {
    const TAKEN: u32 = 1;
    /// Set for `and rsp, -N`. A scan for that then needs no table.
    const ALIGNS_STACK: u32 = 2;
    const FLAG_BITS: u32 = 2;
    const BOUNDARIES: usize = 4;

    /// A signal's handler comes next.
    pub const SIGNAL: Self = Self::at(0);
    /// The trace lacks what comes next, or its addresses.
    pub const MISSING: Self = Self::at(1);
    /// The selectors leave out the rest of the call.
    pub const UNSELECTED: Self = Self::at(2);
    pub const END_OF_CALL: Self = Self::at(3);

    const fn at(index: usize) -> Self {
        Self((index as u32) << Self::FLAG_BITS)
    }

    /// For a table with [`Code::token_count`] entries.
    #[inline]
    pub fn index(self) -> usize {
        (self.0 >> Self::FLAG_BITS) as usize
    }

    #[inline]
    pub fn is_boundary(self) -> bool {
        self.index() < Self::BOUNDARIES
    }

    pub fn taken(self) -> Self {
        Self(self.0 | Self::TAKEN)
    }

    pub fn any_aligns_stack(tokens: &[Self]) -> bool {
        tokens.iter().fold(0, |flags, token| flags | token.0) & Self::ALIGNS_STACK != 0
    }

    pub fn instructions_among(tokens: &[Self]) -> u64 {
        tokens.iter().fold(0u32, |count, token| count + u32::from(!token.is_boundary())).into()
    }

    pub fn first_missing(tokens: &[Self]) -> Option<usize> {
        // There is hardly ever one, and the first loop becomes vector code.
        let has_any = tokens.iter().fold(false, |has_any, token| has_any | (*token == Self::MISSING));
        has_any.then(|| tokens.iter().position(|token| *token == Self::MISSING))?
    }

    /// How many tokens two paths begin with in common.
    pub fn common_length(first: &[Self], second: &[Self]) -> usize {
        // A loop without an early exit becomes vector code.
        const AT_ONCE: usize = 64;
        let are_equal =
            |(a, b): &(&[Self], &[Self])| a.iter().zip(*b).fold(0, |bits, (a, b)| bits | (a.0 ^ b.0)) == 0;
        let groups = first.chunks_exact(AT_ONCE).zip(second.chunks_exact(AT_ONCE));
        let start = AT_ONCE * groups.take_while(are_equal).count();
        start + first[start..].iter().zip(&second[start..]).take_while(|(a, b)| a == b).count()
    }
}

/// One build of one file, in any trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileId(pub u32);

/// What a token stands for.
pub struct StaticInstruction<'t> {
    pub encoding: &'t Encoding,
    /// Empty unless addresses are compared.
    pub operands: &'t [MemoryOperand],
    pub file: FileId,
    pub offset: u64,
    /// The first trace that has it, and its id there.
    pub side: usize,
    pub id: InstructionId,
}

/// The code of one trace or two. A *side* is the index of one of them.
pub struct Code<'t> {
    /// Whether every trace has accesses.
    pub has_addresses: bool,
    /// By token. A boundary has none.
    instructions: Vec<Option<StaticInstruction<'t>>>,
    word_counts: Vec<u32>,
    /// By side, and then by instruction.
    tokens: Vec<Vec<Token>>,
    /// By side, and then by module.
    files: Vec<Vec<FileId>>,
}

impl<'t> Code<'t> {
    pub fn new(sides: &[&Selection<'t>]) -> Result<Self> {
        let mut code = Self {
            has_addresses: sides.iter().all(|side| side.trace().has_accesses()),
            instructions: (0..Token::BOUNDARIES).map(|_| None).collect(),
            word_counts: vec![0; Token::BOUNDARIES],
            tokens: Vec::new(),
            files: identify_files(sides)?,
        };
        let mut known = FxHashMap::default();
        for (side, selection) in sides.iter().enumerate() {
            let trace = selection.trace();
            let table = trace.operands()?.filter(|_| code.has_addresses);
            let aligns: Vec<bool> =
                trace.encodings().iter().map(|it| stack_alignment(it).is_some()).collect();
            let mut tokens = Vec::with_capacity(trace.instructions().len());
            for (instruction, id) in trace.instructions().iter().zip((0..).map(InstructionId)) {
                let module = trace.module(instruction.module);
                let mut offset = module.offset_of(instruction.address);
                // Generated code has no file, and randomisation keeps only its place in the page.
                if module.kind == ModuleKind::Generated && sides.len() > 1 {
                    offset %= PAGE_SIZE;
                }
                let file = code.file(side, instruction.module);
                let encoding = trace.encoding(instruction.encoding);
                let operands = table.map_or(&[][..], |table| table.of(id));
                tokens.push(*known.entry((file, offset, encoding, operands)).or_insert_with(|| {
                    let flags = if aligns[instruction.encoding.index()] { Token::ALIGNS_STACK } else { 0 };
                    code.word_counts.push(operands.iter().map(|it| it.word_count() as u32).sum());
                    code.instructions.push(Some(StaticInstruction {
                        encoding,
                        operands,
                        file,
                        offset,
                        side,
                        id,
                    }));
                    Token(Token::at(code.instructions.len() - 1).0 | flags)
                }));
            }
            code.tokens.push(tokens);
        }
        Ok(code)
    }

    pub fn token_count(&self) -> usize {
        self.instructions.len()
    }

    /// The token of each instruction in a side's table.
    pub fn tokens(&self, side: usize) -> &[Token] {
        &self.tokens[side]
    }

    pub fn file(&self, side: usize, module: ModuleId) -> FileId {
        self.files[side][module.index()]
    }

    /// What each token stands for, by its index.
    pub fn instructions(&self) -> impl Iterator<Item = Option<&StaticInstruction<'t>>> {
        self.instructions.iter().map(Option::as_ref)
    }

    #[inline]
    pub fn instruction(&self, token: Token) -> Option<&StaticInstruction<'t>> {
        self.instructions[token.index()].as_ref()
    }

    pub fn flow(&self, token: Token) -> Option<Flow> {
        self.instruction(token).map(|instruction| instruction.encoding.flow)
    }

    #[inline]
    pub fn operands(&self, token: Token) -> &'t [MemoryOperand] {
        self.instruction(token).map_or(&[], |instruction| instruction.operands)
    }

    #[inline]
    pub fn word_count(&self, tokens: &[Token]) -> usize {
        tokens.iter().map(|token| self.word_counts[token.index()] as usize).sum()
    }
}

fn identify_files(sides: &[&Selection]) -> Result<Vec<Vec<FileId>>> {
    let mut known = FxHashMap::default();
    let mut files = Vec::new();
    for selection in sides {
        let functions = selection.functions()?;
        let identify = |(module, id): (&Module, u32)| {
            let (image, _) = functions.link(ModuleId(id), ptrec_trace::Address(module.bias));
            let next = FileId(known.len() as u32);
            *known.entry(identity(module, &functions.images()[image])).or_insert(next)
        };
        files.push(selection.trace().modules().iter().zip(0..).map(identify).collect());
    }
    Ok(files)
}

/// A file's build-id, or else its name and layout.
fn identity(module: &Module, image: &Image) -> String {
    let symbols = &image.symbols;
    match module.kind {
        ModuleKind::File if !symbols.build_id.is_empty() => hex::encode(&symbols.build_id),
        ModuleKind::File => format!("{} {:?} {:?}", image.name, symbols.entry, symbols.segments),
        _ => image.name.clone(),
    }
}

/// The N of `and rsp, -N`, if that is more than a stack has anyway.
pub fn stack_alignment(encoding: &Encoding) -> Option<u64> {
    let instruction = decode(encoding)?;
    let is_mask = instruction.mnemonic() == Mnemonic::And && instruction.op0_register() == Register::RSP;
    let alignment = instruction.try_immediate(1).ok().filter(|_| is_mask)?.wrapping_neg();
    (alignment.is_power_of_two() && alignment > STACK_ALIGNMENT).then_some(alignment)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_difference_is_found_wherever_it_lies() {
        let path: Vec<Token> = (0..200).map(Token::at).collect();
        for index in 0..path.len() {
            let mut other = path.clone();
            other[index] = other[index].taken();
            assert_eq!(Token::common_length(&path, &other), index);
            assert_eq!(Token::common_length(&path, &path[..index]), index);
        }
    }
}
