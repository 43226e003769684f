//! Everything that the plugin asks of QEMU.
//!
//! The plugin interface of QEMU 7.2 reaches neither registers nor memory. A QEMU built with loadable modules, as
//! Debian's and Ubuntu's are, exports its internal functions too. They are looked up by name, so that a QEMU
//! without one is refused with that name.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

pub type PluginId = u64;
pub type Callback = extern "C" fn(cpu: c_uint, data: usize);

/// From this version of the plugin interface on, callbacks get a word of the plugin's own in place of its id.
const FIRST_INTERFACE_WITH_USER_DATA: c_int = 7;

/// QEMU reads this before it calls the plugin, and no one value suits all releases. So ptrec, which has asked QEMU
/// for its release, puts the value in the environment, and the plugin takes it from there as it is loaded.
#[unsafe(export_name = "qemu_plugin_version")]
static INTERFACE_VERSION: AtomicI32 = AtomicI32::new(1);

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn choose_interface_version() {
        if let Some(version) = std::env::var("PTREC_PLUGIN_INTERFACE").ok().and_then(|text| text.parse().ok())
        {
            INTERFACE_VERSION.store(version, Relaxed);
        }
    }
    choose_interface_version
};

/// The start of what QEMU tells a plugin about itself, `qemu_info_t`.
#[repr(C)]
pub struct QemuInfo {
    target_name: *const c_char,
    oldest_interface: c_int,
    interface: c_int,
}

/// The plugin, as QEMU knows it.
#[derive(Clone, Copy)]
pub struct Plugin {
    id: PluginId,
    /// The version of the interface that QEMU speaks, which may be later than the one that the plugin declared.
    interface: c_int,
}

unsafe extern "C" {
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
}

fn find(names: &[&CStr]) -> Option<NonNull<c_void>> {
    // SAFETY: a null handle searches the whole process, and the name is a C string.
    names.iter().find_map(|name| NonNull::new(unsafe { dlsym(ptr::null_mut(), name.as_ptr()) }))
}

macro_rules! functions {
    ($($field:ident = $($name:literal)|+: fn($($parameter:ty),*) $(-> $result:ty)?;)*) => {
        struct Functions {
            $($field: unsafe extern "C" fn($($parameter),*) $(-> $result)?,)*
        }

        /// Looks up QEMU's functions, or names the first that is missing.
        pub fn find_functions() -> Result<(), String> {
            let functions = Functions {
                $($field: {
                    let names = [$($name),+];
                    let address = find(&names).ok_or_else(|| names[0].to_string_lossy().into_owned())?;
                    // SAFETY: the signature is that of QEMU's function by this name.
                    unsafe {
                        std::mem::transmute::<NonNull<c_void>, unsafe extern "C" fn($($parameter),*) $(-> $result)?>(address)
                    }
                },)*
            };
            FUNCTIONS.get_or_init(|| functions);
            Ok(())
        }
    };
}

// Each function is taken under the first of its names that this QEMU has.
// Where releases differ by a last argument, the signature has it. A function without it ignores that register.
functions! {
    on_translation = c"qemu_plugin_register_vcpu_tb_trans_cb": fn(PluginId, *const c_void, usize);
    on_block = c"qemu_plugin_register_vcpu_tb_exec_cb": fn(TranslationBlock, Callback, c_int, usize);
    on_instruction = c"qemu_plugin_register_vcpu_insn_exec_cb": fn(TranslatedInstruction, Callback, c_int, usize);
    reset = c"qemu_plugin_reset": fn(PluginId, extern "C" fn(usize), usize);
    block_address = c"qemu_plugin_tb_vaddr": fn(TranslationBlock) -> u64;
    block_length = c"qemu_plugin_tb_n_insns": fn(TranslationBlock) -> usize;
    block_instruction = c"qemu_plugin_tb_get_insn": fn(TranslationBlock, usize) -> TranslatedInstruction;
    instruction_address = c"qemu_plugin_insn_vaddr": fn(TranslatedInstruction) -> u64;
    instruction_length = c"qemu_plugin_insn_size": fn(TranslatedInstruction) -> usize;
    instruction_bytes = c"qemu_plugin_insn_data": fn(TranslatedInstruction, *mut u8, usize) -> *const u8;
    cpu = c"qemu_get_cpu": fn(c_uint) -> *mut u64;
    new_byte_array = c"g_byte_array_new": fn() -> *mut ByteArray;
    resize_byte_array = c"g_byte_array_set_size": fn(*mut ByteArray, c_uint) -> *mut ByteArray;
    read_register = c"x86_cpu_gdb_read_register": fn(*mut u64, *mut ByteArray, c_int) -> c_int;
    write_register = c"x86_cpu_gdb_write_register": fn(*mut u64, *const u64, c_int) -> c_int;
    access_virtual = c"cpu_memory_rw_debug": fn(*mut u64, u64, *mut u64, usize, bool) -> c_int;
    read_physical = c"physical_memory_read" | c"cpu_physical_memory_read" | c"cpu_physical_memory_rw": fn(u64, *mut u8, u64, bool);
    write_physical = c"physical_memory_write" | c"cpu_physical_memory_write" | c"cpu_physical_memory_rw": fn(u64, *const u8, u64, bool);
    interrupt = c"cpu_interrupt": fn(*mut u64, c_int);
    ticks = c"cpu_get_ticks": fn() -> u64;
    lock = c"qemu_mutex_lock_iothread_impl" | c"bql_lock_impl": fn(*const c_char, c_int);
    unlock = c"qemu_mutex_unlock_iothread" | c"bql_unlock": fn();
}

static FUNCTIONS: OnceLock<Functions> = OnceLock::new();

fn qemu() -> &'static Functions {
    FUNCTIONS.get().expect("installing the plugin found the functions")
}

impl Plugin {
    pub fn new(id: PluginId, info: &QemuInfo) -> Self {
        Self { id, interface: info.interface }
    }

    /// Calls `instrument` with every block that QEMU translates. It must be the same function each time.
    pub fn on_translation(self, instrument: fn(TranslationBlock)) {
        static INSTRUMENT: OnceLock<fn(TranslationBlock)> = OnceLock::new();
        extern "C" fn with_user_data(block: TranslationBlock, _: usize) {
            if let Some(instrument) = INSTRUMENT.get() {
                instrument(block);
            }
        }
        extern "C" fn with_id(_: PluginId, block: TranslationBlock) {
            with_user_data(block, 0);
        }

        INSTRUMENT.get_or_init(|| instrument);
        let callback = if self.interface >= FIRST_INTERFACE_WITH_USER_DATA {
            with_user_data as *const c_void
        } else {
            with_id as *const c_void
        };
        // SAFETY: the id is the one that QEMU gave, and the callback has the signature that this QEMU calls.
        unsafe { (qemu().on_translation)(self.id, callback, 0) }
    }

    /// Soon drops all translations and callbacks, and calls `then` before any virtual CPU goes on.
    /// Its argument is the id or the user data, depending on the interface.
    pub fn drop_translations(self, then: extern "C" fn(usize)) {
        // SAFETY: the id is the one that QEMU gave.
        unsafe { (qemu().reset)(self.id, then, 0) }
    }
}

/// The guest's time stamp counter.
pub fn guest_ticks() -> u64 {
    // SAFETY: it takes no arguments, and locks for itself.
    unsafe { (qemu().ticks)() }
}

pub fn read_physical(address: u64) -> u64 {
    let mut bytes = [0; 8];
    // SAFETY: the buffer has the length given. QEMU checks the guest's address.
    unsafe { (qemu().read_physical)(address, bytes.as_mut_ptr(), 8, false) };
    u64::from_le_bytes(bytes)
}

pub fn write_physical(address: u64, bytes: &[u8]) {
    // SAFETY: a write only reads the buffer, which has the length given. QEMU checks the guest's address.
    unsafe { (qemu().write_physical)(address, bytes.as_ptr(), bytes.len() as u64, true) }
}

/// A block under translation. Only QEMU makes one, and it lasts for that callback.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct TranslationBlock(*mut c_void);

/// An instruction of a [`TranslationBlock`].
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct TranslatedInstruction(*mut c_void);

/// `enum qemu_plugin_cb_flags`. For a callback that uses registers, QEMU first stores those that it holds in the host's.
#[derive(Clone, Copy)]
pub enum RegisterAccess {
    None = 0,
    ReadWrite = 2,
}

impl TranslationBlock {
    pub fn address(self) -> u64 {
        // SAFETY: the block is under translation.
        unsafe { (qemu().block_address)(self) }
    }

    pub fn instructions(self) -> impl Iterator<Item = TranslatedInstruction> {
        // SAFETY: the block is under translation, and each index is below its length.
        unsafe { (0..(qemu().block_length)(self)).map(move |index| (qemu().block_instruction)(self, index)) }
    }

    pub fn on_start(self, callback: Callback) {
        // SAFETY: the block is under translation.
        unsafe { (qemu().on_block)(self, callback, RegisterAccess::ReadWrite as c_int, 0) }
    }
}

impl TranslatedInstruction {
    pub fn address(self) -> u64 {
        // SAFETY: its block is under translation.
        unsafe { (qemu().instruction_address)(self) }
    }

    /// The encoding, padded with zeros, and its length.
    pub fn bytes(self) -> ([u8; 16], u8) {
        let mut bytes = [0; 16];
        // SAFETY: its block is under translation. From 9.1 on, QEMU fills the buffer and returns a count.
        // Before, it ignores the buffer and returns a pointer to the instruction's bytes.
        unsafe {
            let length = (qemu().instruction_length)(self).min(bytes.len());
            let result = (qemu().instruction_bytes)(self, bytes.as_mut_ptr(), length);
            if result.addr() > length {
                result.copy_to(bytes.as_mut_ptr(), length);
            }
            (bytes, length as u8)
        }
    }

    /// Has `callback` called with `data` each time before the instruction runs.
    pub fn before(self, callback: Callback, data: usize, access: RegisterAccess) {
        // SAFETY: its block is under translation.
        unsafe { (qemu().on_instruction)(self, callback, access as c_int, data) }
    }
}

/// GLib's `GByteArray`.
#[repr(C)]
struct ByteArray {
    data: *const u8,
    length: c_uint,
}

/// A general register's value is its position in QEMU's register file.
#[derive(Clone, Copy)]
pub enum Register {
    Rax = 0,
    Rcx = 1,
    Rdx = 2,
    Rbx = 3,
    Rsp = 4,
    Rip,
}

/// A virtual CPU, for use on its own thread.
pub struct VirtualCpu {
    state: *mut u64,
    registers: *mut u64,
    /// RIP follows the general registers, of which a QEMU that knows APX has more.
    instruction_pointer: *mut u64,
    scratch: *mut ByteArray,
}

impl VirtualCpu {
    // The numbers of registers in QEMU's interface for gdb.
    const GDB_RAX: c_int = 0;
    const GDB_RIP: c_int = 16;
    const GDB_CR3: c_int = 29;
    const CPU_INTERRUPT_NMI: c_int = 0x200;
    /// How far into QEMU's state for a CPU a register is looked for, in words.
    const SEARCHED_WORDS: usize = 1 << 14;
    /// Arbitrary values that a register is given while it is looked for.
    const PROBES: [u64; 2] = [0x7074_7265, 0x6365_7274];

    pub fn new(index: c_uint) -> Self {
        // SAFETY: the index is that of a running CPU.
        let mut cpu = unsafe {
            Self {
                state: (qemu().cpu)(index),
                registers: ptr::null_mut(),
                instruction_pointer: ptr::null_mut(),
                scratch: (qemu().new_byte_array)(),
            }
        };
        cpu.registers = cpu.locate(Self::GDB_RAX);
        cpu.instruction_pointer = cpu.locate(Self::GDB_RIP);
        cpu
    }

    /// Finds where QEMU keeps a register.
    ///
    /// The debugger's functions are too slow for every block, and the registers' offsets differ between builds.
    /// So this changes the register through those functions, sees which word follows, and puts the value back.
    fn locate(&self, number: c_int) -> *mut u64 {
        let saved = self.debugger_register(number);
        let holds = |word: *mut u64, value: u64| {
            // SAFETY: the search ends at the register, so each word read is inside QEMU's state for this CPU.
            unsafe {
                (qemu().write_register)(self.state, &value, number);
                word.read_volatile() == value
            }
        };
        let mut words = (0..Self::SEARCHED_WORDS).map(|offset| self.state.wrapping_add(offset));
        let found = words.find(|&word| Self::PROBES.iter().chain([&saved]).all(|&value| holds(word, value)));
        found.expect("this QEMU keeps its registers in an unknown place")
    }

    #[inline(always)]
    fn pointer_to(&self, register: Register) -> *mut u64 {
        match register {
            Register::Rip => self.instruction_pointer,
            general => self.registers.wrapping_add(general as usize),
        }
    }

    /// A register's value. RIP is current only at the start of a block.
    #[inline(always)]
    pub fn get(&self, register: Register) -> u64 {
        // SAFETY: `new` found the registers, and the CPU stands still during a callback.
        unsafe { self.pointer_to(register).read() }
    }

    pub fn set(&mut self, register: Register, value: u64) {
        // SAFETY: as in `get`.
        unsafe { self.pointer_to(register).write(value) }
    }

    pub fn cr3(&self) -> u64 {
        self.debugger_register(Self::GDB_CR3)
    }

    fn debugger_register(&self, number: c_int) -> u64 {
        let mut bytes = [0; 8];
        // SAFETY: the array is this CPU's own, and QEMU appends the register's bytes to it.
        unsafe {
            (qemu().resize_byte_array)(self.scratch, 0);
            (qemu().read_register)(self.state, self.scratch, number);
            (*self.scratch)
                .data
                .copy_to(bytes.as_mut_ptr(), bytes.len().min((*self.scratch).length as usize));
        }
        u64::from_le_bytes(bytes)
    }

    /// Reads words at a virtual address, if it is mapped.
    pub fn read<const N: usize>(&self, address: u64) -> Option<[u64; N]> {
        let mut words = [0; N];
        // SAFETY: the buffer has the length given. QEMU checks the guest's address.
        let failed =
            unsafe { (qemu().access_virtual)(self.state, address, words.as_mut_ptr(), 8 * N, false) };
        (failed == 0).then_some(words)
    }

    pub fn raise_nmi(&self) {
        // SAFETY: callbacks run without QEMU's big lock, which raising an interrupt needs.
        unsafe {
            (qemu().lock)(c"ptrec".as_ptr(), 0);
            (qemu().interrupt)(self.state, Self::CPU_INTERRUPT_NMI);
            (qemu().unlock)();
        }
    }
}
