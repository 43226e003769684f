//! A program that needs no process, and the listings and packets of its fragments.

use std::cell::RefCell;
use std::fmt::Write;
use std::sync::atomic::AtomicU32;

use iced_x86::{Decoder, DecoderOptions, Formatter, Instruction, IntelFormatter, MemorySizeOptions};
use ptrec_raw::packet::{Packet, PacketReader, PacketWriter};
use ptrec_raw::{Address, Generation};
use rustc_hash::FxHashSet;

use super::super::*;
use crate::engines::software::dbt::pack::{
    BATCH, ExitTable, FragmentId, NewFragment, TemplateStart, Templates, expand_templates,
};
use crate::engines::software::dbt::runtime::{CacheAddress, ExitId, Gpr, RecoveryPoint, Routine, Slot};
use crate::engines::software::shared::code::{Stability, UnpatchedPage};
use crate::engines::software::shared::instruction::Decoded;
use crate::engines::software::shared::return_stack::ReturnStack;
use crate::engines::software::shared::stream::Pending;

pub const START: u64 = 0x40_1000;
/// As with a real static program, the code cache is out of a displacement's reach.
const CACHE: u64 = 0x7fff_0000_0000;
pub const ROUTINES: CacheAddress = CacheAddress(CACHE + 0x9_0000);
pub const FRAGMENT: CacheAddress = CacheAddress(CACHE + 0xa_0000);

/// A program that is a slice of bytes at [`START`], and the exits of what has been translated of it.
pub struct Program {
    bytes: Vec<u8>,
    pub stability: Stability,
    pub breakpoints: FxHashSet<Address>,
    pub logs_addresses: bool,
    exits: ExitTable,
    saved: RefCell<SavedLists>,
}

impl FetchCode for &Program {
    fn unpatched_page(&mut self, _address: Address) -> Option<UnpatchedPage> {
        None
    }

    fn fetch(&mut self, address: Address) -> Option<(Decoded, Stability)> {
        let rest = self.bytes.get(address.0.checked_sub(START)? as usize..)?;
        Some((Decoded::new(address, rest)?, self.stability))
    }

    fn forbidding_keys(&self, _address: Address) -> u32 {
        0
    }

    fn publish(&mut self, _address: Address, _bytes: &[u8]) -> Generation {
        Generation(0)
    }
}

impl Program {
    /// Each instruction is given as its bytes and its text, which must agree.
    pub fn new(instructions: &[(&str, &str)]) -> Self {
        let mut bytes = Vec::new();
        for (hex, text) in instructions {
            let address = Address(START + bytes.len() as u64);
            let code = hex::decode(hex.replace(' ', "")).unwrap();
            assert_eq!(text_of(&Decoded::new(address, &code).unwrap().instruction), *text);
            bytes.extend(code);
        }
        let exits = ExitTable::new().unwrap();
        Self {
            bytes,
            stability: Stability::Fixed,
            breakpoints: FxHashSet::default(),
            logs_addresses: false,
            exits,
            saved: RefCell::default(),
        }
    }

    pub fn builder(&self) -> FragmentBuilder<'_, &Self> {
        FragmentBuilder {
            code: self,
            breakpoints: &self.breakpoints,
            emulates_cpuid: false,
            logs_addresses: self.logs_addresses,
        }
    }

    /// Translates the code at an address for the first time, and returns the listing.
    pub fn translate(&self, start: u64) -> String {
        listing(&self.emit(&self.builder().straight(Address(start), |_| false).unwrap()))
    }

    /// Translates a hot path through all but the last of these addresses, which is where it goes on.
    pub fn translate_along(&self, addresses: &[u64]) -> String {
        let retired = |pair: &[u64]| {
            let (decoded, _) = self.builder().code.fetch(Address(pair[0])).unwrap();
            decoded.retired(decoded.end().0 != pair[1])
        };
        let path: Vec<_> = addresses.windows(2).map(retired).collect();
        listing(&self.emit(&self.builder().along(&path, addresses.last().copied().map(Address)).unwrap()))
    }

    pub fn emit(&self, list: &InstructionList) -> Emitted {
        self.emit_with(list, Entrances::default())
    }

    /// Whatever is emitted must come out the same from what is saved of it.
    pub fn emit_with(&self, list: &InstructionList, entrances: Entrances) -> Emitted {
        let (fragment, first_exit) = {
            let fragments = self.exits.fragments();
            (FragmentId(fragments.count() as u32), fragments.next_exit())
        };
        let placement = Placement { fragment, first_exit, ..placement(entrances) };
        let mut emitted = Emitted::with_points();
        emitted.emit_fragment(list, placement).unwrap();
        let new = NewFragment {
            instructions: list.instructions.iter().map(|listed| listed.retired),
            end: list.end_address(),
            generation: list.generation,
            exits: &emitted.exits,
            addresses: list.plan.as_ref().map(|plan| plan.addresses.clone()),
        };
        self.exits.add(new).unwrap();

        let mut saved = self.saved.borrow_mut();
        saved.add(list);
        let mut again = Emitted::default();
        again.emit_fragment(&saved.restore(fragment, &self.exits.fragments()).unwrap(), placement).unwrap();
        assert_eq!(again.code.bytes(), emitted.code.bytes());
        emitted
    }

    /// The packets for a log, and what its last entry leaves pending.
    pub fn packets(&self, log: &[u32]) -> String {
        let entries: Vec<_> = log.iter().copied().map(AtomicU32::new).collect();
        let mut writer = PacketWriter::default();
        let mut returns = ReturnStack::default();
        let mut room = [TemplateStart::NONE; BATCH];
        let templates = Templates::find(&self.exits, &entries, &mut room);
        let (count, pending) = expand_templates(&templates, Generation(0), &mut writer, &mut returns);

        let bytes = writer.take();
        let mut reader = PacketReader::new(bytes, 0);
        let mut last_ip = 0;
        let mut parts = Vec::new();
        while reader.offset < bytes.len() {
            let part = match reader.read().unwrap() {
                Packet::Tnt { bits, count } => {
                    let before = parts.pop_if(|last: &mut String| last.starts_with("TNT"));
                    format!("{}{bits:0width$b}", before.unwrap_or("TNT ".into()), width = count as usize)
                }
                Packet::Tip(ip) => format!("TIP {:#x}", ip.expand(&mut last_ip).unwrap().0),
                other => panic!("no template has {other:?}"),
            };
            parts.push(part);
        }
        if pending != Pending::Nothing {
            parts.push(format!("{pending:?} pending"));
        }
        if count < log.len() {
            parts.push(format!("stopped after {count}"));
        }
        parts.join(", ")
    }
}

pub fn placement(entrances: Entrances) -> Placement {
    Placement {
        address: FRAGMENT,
        routines: ROUTINES,
        indirect_table: CacheAddress(CACHE),
        entrances,
        fragment: FragmentId(0),
        first_exit: ExitId::FIRST,
    }
}

fn text_of(instruction: &Instruction) -> String {
    let mut formatter = IntelFormatter::new();
    let options = formatter.options_mut();
    options.set_hex_prefix("0x");
    options.set_hex_suffix("");
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    options.set_show_branch_size(false);
    options.set_space_after_operand_separator(true);
    options.set_memory_size_options(MemorySizeOptions::Never);
    let mut text = String::new();
    formatter.format(instruction, &mut text);
    text
}

/// Puts names in place of the numbers of slots and routines, and offsets in place of addresses in the fragment.
fn with_names(mut text: String) -> String {
    let mut slots = vec![
        (Slot::LOG_POSITION, "log_position".to_owned()),
        (Slot::MINUS_LIMIT, "minus_limit".to_owned()),
        (Slot::PROGRAM_GS, "program_gs".to_owned()),
        (Slot::TARGET, "target".to_owned()),
    ];
    slots.extend(Gpr::ALL.map(|register| (Slot::of(register), name_of(register))));
    for (Slot(offset), name) in slots {
        let number = if offset < 10 { offset.to_string() } else { format!("{offset:#x}") };
        text = text.replace(&format!("gs:[{number}]"), &format!("gs:[{name}]"));
    }
    for routine in [Routine::DirectMiss, Routine::NextChunk, Routine::Syscall] {
        text = text.replace(&format!("{:#x}", routine.address(ROUTINES).0), &format!("{routine:?}"));
    }
    text.replace(&format!("{:#x}", FRAGMENT.0 >> 12), "+").replace(&format!("{:#x}", CACHE / 8), "table/8")
}

fn name_of(register: Gpr) -> String {
    format!("{register:?}").to_lowercase()
}

fn point_text(point: RecoveryPoint) -> String {
    let mut spilled: Vec<_> = point.spilled.registers().map(name_of).collect();
    if point.spilled.has_log_position() {
        spilled.push("log_position".to_owned());
    }
    let progress = format!("{:?}", point.progress).replace("(ExitId(", "(").replace("))", ")");
    format!("{progress} {}", spilled.join(" "))
}

/// The fragment from its body on.
pub fn listing(emitted: &Emitted) -> String {
    listing_from(emitted, emitted.body)
}

pub fn listing_from(emitted: &Emitted, first: FragmentOffset) -> String {
    let code = &emitted.code.bytes()[first.0 as usize..];
    let mut text = String::from("\n");
    let mut shown = None;
    for instruction in Decoder::with_ip(64, code, FRAGMENT.0 + u64::from(first.0), DecoderOptions::NONE) {
        let offset = (instruction.ip() - FRAGMENT.0) as u32;
        let point = emitted.recovery_point_at(FragmentOffset(offset)).unwrap();
        let point = if shown.replace(point) == Some(point) { String::new() } else { point_text(point) };
        let mut meaning = with_names(text_of(&instruction));
        if let Some(link) = emitted.links.iter().find(|link| link.jump.0 == offset + 1) {
            write!(meaning, " ({:#x}{})", link.target.0, if link.is_checked { "?" } else { "" }).unwrap();
        }
        writeln!(text, "{}", format!("{offset:03x}  {meaning:<34}{point}").trim_end()).unwrap();
    }
    text
}

#[track_caller]
pub fn assert_listing(listing: &str, expected: &str) {
    assert!(listing == expected, "the fragment is:{listing}");
}
