//! What the kernel's symbols say about its code.

use ptrec_raw::Address;
use ptrec_trace::MachineId;
use rustc_hash::{FxHashMap, FxHashSet};

/// The lowest address that counts as the kernel's.
pub const KERNEL_HALF: Address = Address(1 << 63);

/// The symbols of each machine's kernel.
#[derive(Default)]
pub struct Kernels {
    pub host: KernelSymbols,
    /// Guest `n` is machine `n + 1`.
    pub guests: Vec<KernelSymbols>,
}

impl Kernels {
    pub fn of(&self, machine: MachineId) -> &KernelSymbols {
        machine.index().checked_sub(1).map_or(&self.host, |guest| &self.guests[guest])
    }
}

/// A symbol of the kernel's code.
pub struct KernelSymbol<'a> {
    pub start: Address,
    /// The distance to the next symbol, since kallsyms has no sizes. The last symbol's is 0.
    pub length: u64,
    pub name: &'a str,
}

/// Why the CPU comes to an entry point of the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelEntry {
    Syscall,
    /// A syscall with the 32-bit table.
    CompatSyscall,
    Breakpoint,
    Fault,
    Interrupt,
    /// Under FRED, the successor of the IDT, all events enter at one address. Only the handler that this code then
    /// calls shows the reason.
    Shared,
}

/// The functions that take a thread's perf events off its CPU, and put them back.
const EVENTS_SWITCH_OUT: &str = "__perf_event_task_sched_out";
const EVENTS_SWITCH_IN: &str = "__perf_event_task_sched_in";

/// Functions that run only because the thread is being recorded.
const RECORDER_FUNCTIONS: &[&str] = &[
    "trace_syscall_enter",
    "trace_syscall_exit",
    "__traceiter_sys_enter",
    "__traceiter_sys_exit",
    "perf_syscall_enter",
    "perf_syscall_exit",
    "ptrace_notify",
    "ptrace_stop",
    EVENTS_SWITCH_IN,
    EVENTS_SWITCH_OUT,
    "perf_event_nmi_handler",
    "intel_pt_interrupt",
    "perf_event_exit_task",
    "perf_event_mmap_event",
    "perf_iterate_sb",
    "pt_event_stop",
];

/// Each tracepoint's handler is named so.
const TRACEPOINT_HANDLERS: &str = "perf_trace_";

/// The lines of `/proc/kallsyms` that name code.
#[derive(Default)]
pub struct KernelSymbols {
    text: String,
    /// Each symbol's address, and its name's range in `text`, in order of address.
    symbols: Vec<(Address, std::ops::Range<usize>)>,
    entries: FxHashMap<Address, KernelEntry>,
    /// Where the recorder's own kernel code begins.
    pub recorder_functions: FxHashSet<Address>,
    /// The one of those functions inside which a thread's stream stops when it leaves its CPU.
    pub events_switch_out: Option<Address>,
    /// The address of `__switch_to`, where a CPU passes from one thread to the next.
    pub switch_to: Option<Address>,
    /// The build-id of the kernel's image, or nothing.
    pub build_id: Vec<u8>,
}

impl KernelSymbols {
    /// A recording adds the line `build-id HEX` to those of the kernel.
    pub fn parse(kallsyms: &[u8]) -> Self {
        let mut parsed = Self::default();
        let mut fred_handlers = Vec::new();
        for line in String::from_utf8_lossy(kallsyms).lines() {
            if let Some(digits) = line.strip_prefix("build-id ") {
                parsed.build_id = hex::decode(digits).unwrap_or_default();
            }
            let mut fields = line.split_ascii_whitespace();
            let address =
                fields.next().and_then(|address| u64::from_str_radix(address, 16).ok()).map(Address);
            if let (Some(address), Some("t" | "T" | "w" | "W"), Some(name)) =
                (address, fields.next(), fields.next())
            {
                parsed.add(address, name);
                fred_handlers.extend(function_name(name).and_then(fred_handler).map(|why| (address, why)));
            }
        }
        // Under the IDT, the kernel calls these same handlers from its entry points, where they begin nothing new.
        if parsed.entries.values().any(|entry| *entry == KernelEntry::Shared) {
            parsed.entries.extend(fred_handlers);
        }
        parsed.symbols.sort_by_key(|symbol| symbol.0);
        parsed
    }

    fn add(&mut self, address: Address, name: &str) {
        self.symbols.push((address, self.text.len()..self.text.len() + name.len()));
        self.text.push_str(name);
        self.entries.extend(entry_of(name).map(|entry| (address, entry)));
        if name == "__switch_to" {
            self.switch_to.get_or_insert(address);
        }
        let Some(function) = function_name(name) else { return };
        if RECORDER_FUNCTIONS.contains(&function) || function.starts_with(TRACEPOINT_HANDLERS) {
            self.recorder_functions.insert(address);
        }
        if function == EVENTS_SWITCH_OUT {
            self.events_switch_out = Some(address);
        }
    }

    /// What it means that the kernel is entered here, or that a [shared](KernelEntry::Shared) entry point calls this.
    pub fn entry(&self, address: Address) -> Option<KernelEntry> {
        // The stubs of devices' interrupt vectors are one table, which has a single symbol.
        let inside_stubs = || {
            self.around(address)
                .filter(|it| it.name.ends_with("_entries_start"))
                .map(|_| KernelEntry::Interrupt)
        };
        self.entries.get(&address).copied().or_else(inside_stubs)
    }

    /// The symbol that holds an address.
    pub fn around(&self, address: Address) -> Option<KernelSymbol<'_>> {
        let after = self.symbols.partition_point(|symbol| symbol.0 <= address);
        let (start, name) = self.symbols[..after].last()?;
        let length = self.symbols.get(after).map_or(0, |(next, _)| next.0 - start.0);
        Some(KernelSymbol { start: *start, length, name: &self.text[name.clone()] })
    }

    pub fn is_function_start(&self, address: Address) -> bool {
        self.around(address).is_some_and(|symbol| symbol.start == address)
    }

    /// Whether an address is in the function inside which a thread's stream resumes when it gets a CPU.
    pub fn is_in_events_switch_in(&self, address: Address) -> bool {
        self.around(address).and_then(|symbol| function_name(symbol.name)) == Some(EVENTS_SWITCH_IN)
    }
}

/// A symbol's name without a suffix such as `.isra.0`. A `.cold` part is not the start of a function.
fn function_name(symbol: &str) -> Option<&str> {
    symbol.split('.').next().filter(|_| !symbol.contains(".cold"))
}

fn entry_of(name: &str) -> Option<KernelEntry> {
    Some(match name {
        "entry_SYSCALL_64" => KernelEntry::Syscall,
        "entry_SYSCALL_compat" | "entry_SYSENTER_compat" | "entry_INT80_compat" | "asm_int80_emulation" => {
            KernelEntry::CompatSyscall
        }
        "asm_exc_int3" => KernelEntry::Breakpoint,
        "asm_exc_nmi" => KernelEntry::Interrupt,
        "asm_fred_entrypoint_user" | "asm_fred_entrypoint_kernel" => KernelEntry::Shared,
        _ if name.starts_with("asm_exc_") => KernelEntry::Fault,
        _ if name.starts_with("asm_sysvec_") || name.ends_with("_entries_start") => KernelEntry::Interrupt,
        _ => return None,
    })
}

/// The kind of event for which FRED's entry points call this function.
fn fred_handler(function: &str) -> Option<KernelEntry> {
    Some(match function.strip_prefix("fred_").unwrap_or(function) {
        "do_syscall_64" => KernelEntry::Syscall,
        "do_fast_syscall_32" | "int80_emulation" => KernelEntry::CompatSyscall,
        "exc_int3" => KernelEntry::Breakpoint,
        "exc_nmi" | "extint" | "common_interrupt" | "spurious_interrupt" => KernelEntry::Interrupt,
        name if name.starts_with("exc_") => KernelEntry::Fault,
        name if name.starts_with("sysvec_") => KernelEntry::Interrupt,
        _ => return None,
    })
}
