//! Gives each memory operand of a fragment its words in the recipe. `step/address_words.rs` says what they must be.

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, Register};
use ptrec_raw::addresses::{Recipe, Slot, Sum};
use ptrec_trace::operand::{Extent, low_bits};
use ptrec_x86::{AddressForm, Detail, LINE_BYTES, Mask, MemoryUse, TILE_ROWS};

use super::arithmetic;
use super::known::{InSlot, KnownRegisters, Shaping};
use crate::engines::software::dbt::pack::FragmentAddresses;
use crate::engines::software::dbt::runtime::{Gpr, valued_entry::VALUE_BYTES};
use crate::engines::software::shared::interruptions::Resumable;
use crate::linux::save_area_bytes;

/// What a fragment does about addresses.
pub struct AddressPlan {
    /// In the order of their values.
    pub logged: Vec<Logged>,
    pub addresses: FragmentAddresses,
}

/// Something that a fragment puts into the log.
#[derive(Clone, Copy)]
pub struct Logged {
    /// The index of the instruction that needs it.
    pub instruction: usize,
    /// Whether it is logged after that instruction. Only the pointer of a `rep` is.
    pub is_after: bool,
    pub source: Source,
    /// Which of the fragment's values it is, or begins with.
    pub value: usize,
}

#[derive(Clone, Copy)]
pub enum Source {
    Register(Gpr),
    /// A bit for each of this many elements.
    Mask(Mask, u8),
    /// The indexes of a gather or scatter, which make several values.
    Vector(Register),
}

/// Its methods return `None` if the recipe is full, or cannot express the instruction.
struct Planner {
    known: KnownRegisters,
    recipe: Recipe,
    logged: Vec<Logged>,
    /// The index of the instruction that is being planned.
    instruction: usize,
}

impl AddressPlan {
    /// Plans as many of these instructions as one fragment can hold. If that is none, the first must be stepped.
    pub fn new(instructions: impl ExactSizeIterator<Item = Instruction>) -> Self {
        let mut planner = Planner {
            known: KnownRegisters::new(),
            recipe: Recipe::default(),
            logged: Vec::new(),
            instruction: 0,
        };
        let mut addresses = FragmentAddresses::with_capacity(instructions.len());
        let mut analyzer = InstructionInfoFactory::new();
        for instruction in instructions.take_while(|instruction| !changes_fs(instruction)) {
            let instruction = &instruction;
            let info = analyzer.info(instruction);
            let Some(uses) = ptrec_x86::memory_uses_among(instruction, info.used_memory()) else { break };
            let Some(prefix) = planner.add_instruction(&uses).and_then(|()| planner.recipe.whole()) else {
                break;
            };
            let resumable = Resumable::of(instruction, &uses);
            addresses.add_instruction(prefix, resumable, pointer_of_rep(&uses));
            arithmetic::follow(&mut planner.known, instruction, info.used_registers());
            planner.instruction += 1;
        }
        let Planner { recipe, mut logged, instruction: planned, .. } = planner;
        logged.retain(|logged| logged.instruction < planned);
        addresses.set_recipe(recipe);
        Self { logged, addresses }
    }
}

/// The segment bases are read when a thread enters translated code, so it must leave that to change one.
fn changes_fs(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Wrfsbase | Mnemonic::Lfs)
        || (instruction.op0_register() == Register::FS && instruction.mnemonic() != Mnemonic::Push)
}

/// A register that moves with each turn, if the instruction is a `rep`. All its pointers move alike.
fn pointer_of_rep(uses: &[MemoryUse]) -> Option<Gpr> {
    Gpr::containing(uses.first().filter(|used| used.detail == Detail::Repeated)?.form.base)
}

impl Planner {
    fn add_instruction(&mut self, uses: &[MemoryUse]) -> Option<()> {
        match pointer_of_rep(uses) {
            Some(pointer) => self.add_rep(uses, pointer),
            None => uses.iter().try_for_each(|used| self.add_operand(used)),
        }
    }

    /// The pointer's value afterwards says how many turns there were, and in which direction. It is the last value.
    fn add_rep(&mut self, uses: &[MemoryUse], pointer: Gpr) -> Option<()> {
        // A 32-bit pointer may wrap, and keeps its upper half if there is no turn.
        if uses[0].form.is_32_bit {
            return None;
        }
        let starts: Vec<Sum> = uses.iter().map(|used| self.address(&used.form)).collect::<Option<_>>()?;
        let before = self.register(pointer.to_iced())?;
        let after = self.log(Source::Register(pointer), true)?;
        let moved = InSlot::of(after).plus_scaled(before, -1);
        self.recipe.words.extend(starts.into_iter().flat_map(|start| [start, moved]));
        Some(())
    }

    fn add_operand(&mut self, used: &MemoryUse) -> Option<()> {
        let MemoryUse { operand, form, detail } = used;
        let words: &[Sum] = match (*detail, operand.extent) {
            (Detail::None, _) => &[self.address(form)?],
            (Detail::WholeLine, _) => {
                let address = self.address(form)?;
                &[self.shape(address, Shaping::masked(!u64::from(LINE_BYTES - 1)))?.as_sum()]
            }
            (Detail::BitNumber(register), _) => {
                let (offset, bit) = (self.offset(form)?, self.register(register)?);
                let offset = self.shape(offset, Shaping::NONE)?;
                let to_element = Shaping::signed(register.size(), (8 * operand.size).ilog2() as u8);
                let element = self.shape(bit.as_sum(), to_element)?;
                &[self.linear(form, offset.plus_scaled(element, operand.size as i32))?]
            }
            (Detail::Mask(mask), Extent::Masked { elements } | Extent::Packed { elements }) => {
                &[self.address(form)?, self.mask(mask, elements)?]
            }
            (Detail::Gather { mask, index_bytes }, Extent::Gathered { elements }) => {
                return self.add_gather(form, mask, elements, index_bytes);
            }
            (Detail::SaveArea(format), _) => {
                // Code that saves registers nearly always loads EAX with a constant just before.
                let is_legacy = format == ptrec_x86::SaveFormat::Legacy;
                let eax = self.known.get(Gpr::Rax).as_constant().or(is_legacy.then_some(0))?;
                let (first, bytes) = (self.address(form)?, save_area_bytes(format, eax as u32));
                &[
                    first,
                    Sum { constant: first.constant.wrapping_add(bytes - u64::from(operand.size)), ..first },
                ]
            }
            (Detail::TileRows, _) => {
                let (start, stride) =
                    (self.register(form.base)?.plus(form.displacement), self.register(form.index)?);
                let last = start.plus_scaled(stride, (u32::from(form.scale) * (TILE_ROWS - 1)) as i32);
                &[self.linear(form, start.as_sum())?, self.linear(form, last)?]
            }
            (Detail::Repeated | Detail::Mask(_) | Detail::Gather { .. }, _) => return None,
        };
        self.recipe.words.extend_from_slice(words);
        Some(())
    }

    fn add_gather(&mut self, form: &AddressForm, mask: Mask, elements: u8, index_bytes: u8) -> Option<()> {
        let active = self.mask(mask, elements)?;
        self.recipe.words.push(active);
        let start = self.register(form.base)?.plus(form.displacement);
        let first_value = self.recipe.values;
        self.log(Source::Vector(form.index), false)?;
        for byte in (0..usize::from(elements)).map(|element| element * usize::from(index_bytes)) {
            let value = InSlot::of(Slot::of_value(first_value + byte / VALUE_BYTES)?);
            let index = match (index_bytes, byte % VALUE_BYTES) {
                (8, _) => value,
                (_, 0) => self.shape(value.as_sum(), Shaping::signed(4, 0))?,
                _ => self.shape(value.as_sum(), Shaping::signed(8, 32))?,
            };
            let address = self.linear(form, start.plus_scaled(index, form.scale.into()))?;
            self.recipe.words.push(address);
        }
        Some(())
    }

    fn mask(&mut self, mask: Mask, elements: u8) -> Option<Sum> {
        let bits = InSlot::of(self.log(Source::Mask(mask, elements), false)?);
        Some(self.shape(bits.as_sum(), Shaping::masked(low_bits(elements.into())))?.as_sum())
    }

    fn address(&mut self, form: &AddressForm) -> Option<Sum> {
        let offset = self.offset(form)?;
        self.linear(form, offset)
    }

    /// `base + index * scale + displacement`.
    fn offset(&mut self, form: &AddressForm) -> Option<Sum> {
        let (base, mut index) = (self.register(form.base)?, self.register(form.index)?);
        if form.index == Register::AL {
            index = self.shape(index.as_sum(), Shaping::masked(0xff))?;
        }
        Some(base.plus(form.displacement).plus_scaled(index, form.scale.into()))
    }

    /// Wraps an offset if it has 32 bits, and adds the segment's base.
    fn linear(&mut self, form: &AddressForm, mut offset: Sum) -> Option<Sum> {
        if form.is_32_bit {
            offset = self.shape(offset, Shaping::LOW_32_BITS)?.as_sum();
        }
        let segment = match form.segment {
            Register::FS => Slot::FS,
            Register::GS => Slot::GS,
            _ => return Some(offset),
        };
        if offset.index != Slot::ZERO {
            offset = self.shape(offset, Shaping::NONE)?.as_sum();
        }
        Some(Sum { index: segment, factor: 1, ..offset })
    }

    /// All 64 bits of the register that has this part, which is logged if need be. No register is 0.
    fn register(&mut self, part: Register) -> Option<InSlot> {
        let Some(register) = Gpr::containing(part) else { return Some(InSlot::default()) };
        if !self.known.can_derive(register) {
            let slot = self.log(Source::Register(register), false)?;
            self.known.note_logged(register, slot);
        }
        self.known.derive(self.known.get(register), &mut self.recipe)
    }

    fn shape(&mut self, sum: Sum, shaping: Shaping) -> Option<InSlot> {
        shaping.add_to(&mut self.recipe, sum)
    }

    /// Returns the slot of the first value.
    fn log(&mut self, source: Source, is_after: bool) -> Option<Slot> {
        let value = self.recipe.values;
        self.logged.push(Logged { instruction: self.instruction, is_after, source, value });
        self.recipe.values +=
            if let Source::Vector(vector) = source { vector.size() / VALUE_BYTES } else { 1 };
        Slot::of_value(value)
    }
}
