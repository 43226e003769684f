//! QEMU's entry into the plugin, and the callbacks that translated code makes.
//!
//! Callbacks slow the guest down, and booting needs few of them. So at first only CPUID, RDMSR, WRMSR and `iret` are
//! instrumented, and the start of each block. When the driver first sets up a trace buffer, all translations are
//! dropped, and from then on branches are instrumented too.

use std::cell::UnsafeCell;
use std::ffi::{CStr, OsStr, c_char, c_int, c_uint};
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::cpu::Cpu;
use crate::instruction::{BlockInstruction, InstructionKind};
use crate::qemu::{self, Plugin, PluginId, QemuInfo, RegisterAccess, TranslationBlock};
use crate::{address_log, variants};

/// The most that `--vm-cpus` accepts.
const MAX_CPUS: usize = 64;

struct CpuSlot(UnsafeCell<Option<Box<Cpu>>>);
// SAFETY: only `with_cpu` reaches into a slot, on the one thread that runs that virtual CPU.
unsafe impl Sync for CpuSlot {}
static CPUS: [CpuSlot; MAX_CPUS] = [const { CpuSlot(UnsafeCell::new(None)) }; MAX_CPUS];

static PLUGIN: OnceLock<Plugin> = OnceLock::new();
/// Whether translations report branches. That slows QEMU down, so it waits until the guest first uses the PT unit.
static FOLLOWING: AtomicBool = AtomicBool::new(false);

/// QEMU's entry into the plugin.
///
/// # Safety
/// `arguments` points to `count` C strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn qemu_plugin_install(
    id: PluginId,
    info: &QemuInfo,
    count: c_int,
    arguments: *const *const c_char,
) -> c_int {
    if let Err(name) = qemu::find_functions() {
        eprintln!("this QEMU does not export the function {name}");
        return 1;
    }
    for index in 0..count as usize {
        // SAFETY: the caller's promise.
        let argument = unsafe { CStr::from_ptr(*arguments.add(index)) };
        if argument.to_bytes().strip_prefix(b"packets=").is_some_and(variants::choose) {
            continue;
        }
        let Some(folder) = argument.to_bytes().strip_prefix(b"address-log=") else {
            eprintln!("unknown plugin option {argument:?}");
            return 1;
        };
        address_log::write_into(OsStr::from_bytes(folder).into());
    }
    PLUGIN.get_or_init(|| Plugin::new(id, info)).on_translation(instrument);
    0
}

/// Has all code translated anew, to report branches. It takes effect when the current block ends.
fn follow_control_flow() {
    extern "C" fn begin(_: usize) {
        FOLLOWING.store(true, Relaxed);
        if let Some(plugin) = PLUGIN.get() {
            plugin.on_translation(instrument);
        }
    }
    if let Some(plugin) = PLUGIN.get().filter(|_| !FOLLOWING.load(Relaxed)) {
        plugin.drop_translations(begin);
    }
}

fn instrument(block: TranslationBlock) {
    let following = FOLLOWING.load(Relaxed);
    block.on_start(block_starts);
    let mut follows_emulated = false;
    for translated in block.instructions() {
        // QEMU runs one translation at every address that maps its page, so only offsets can be kept.
        let offset = translated.address().wrapping_sub(block.address()) as u16;
        let (bytes, length) = translated.bytes();
        let instruction = BlockInstruction { offset, length, kind: InstructionKind::of(&bytes) };
        // QEMU has no callback after an instruction, so the result is amended before the next one. If the block ends
        // there, the callback at the start of the next block does it.
        if follows_emulated {
            translated.before(emulated_instruction_ended, 0, RegisterAccess::ReadWrite);
        }
        if following && address_log::is_wanted() {
            translated.before(any_instruction_starts, instruction.pack(), RegisterAccess::None);
        }
        follows_emulated = instruction.kind.is_emulated();
        if follows_emulated || instruction.kind == InstructionKind::InterruptReturn {
            translated.before(system_instruction_starts, instruction.pack(), RegisterAccess::ReadWrite);
        } else if following && instruction.kind.affects_packets() {
            translated.before(branch_starts, instruction.pack(), RegisterAccess::None);
        }
    }
}

#[inline(always)]
fn with_cpu(index: c_uint, action: impl FnOnce(&mut Cpu)) {
    // SAFETY: QEMU calls back on the thread that runs this virtual CPU, and callbacks do not nest.
    let slot = unsafe { &mut *CPUS[index as usize].0.get() };
    action(slot.get_or_insert_with(|| Cpu::attach(index, follow_control_flow)));
}

extern "C" fn block_starts(index: c_uint, _: usize) {
    with_cpu(index, Cpu::block_starts);
}

extern "C" fn branch_starts(index: c_uint, packed: usize) {
    with_cpu(index, |cpu| cpu.branch_starts(BlockInstruction::unpack(packed)));
}

extern "C" fn system_instruction_starts(index: c_uint, packed: usize) {
    with_cpu(index, |cpu| cpu.system_instruction_starts(BlockInstruction::unpack(packed)));
}

extern "C" fn emulated_instruction_ended(index: c_uint, _: usize) {
    with_cpu(index, Cpu::finish_emulation);
}

extern "C" fn any_instruction_starts(index: c_uint, packed: usize) {
    with_cpu(index, |cpu| cpu.log_instruction(BlockInstruction::unpack(packed)));
}
