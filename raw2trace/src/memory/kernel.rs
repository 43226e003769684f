//! What the kernel's symbols say about its code.

use ptrec_raw::Address;
use rustc_hash::{FxHashMap, FxHashSet};

/// Why the CPU comes to an entry point of the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    Syscall,
    /// A syscall with the 32-bit table.
    CompatSyscall,
    Breakpoint,
    Fault,
    Interrupt,
}

/// Functions that run only because the thread is being recorded.
const RECORDER_FUNCTIONS: &[&str] = &[
    "__traceiter_sys_enter",
    "__traceiter_sys_exit",
    "perf_syscall_enter",
    "perf_syscall_exit",
    "ptrace_notify",
    "ptrace_stop",
    "__perf_event_task_sched_in",
    "__perf_event_task_sched_out",
    "perf_event_nmi_handler",
    "intel_pt_interrupt",
    "perf_event_exit_task",
    "perf_event_mmap_event",
    "pt_event_stop",
];

/// Each tracepoint's handler is named so.
const TRACEPOINT_HANDLERS: &str = "perf_trace_";

/// The lines of `/proc/kallsyms` that name code.
#[derive(Default)]
pub struct KernelSymbols {
    text: String,
    /// Each symbol's address, and its name's place in `text`, in order of address.
    symbols: Vec<(Address, std::ops::Range<usize>)>,
    entries: FxHashMap<Address, Entry>,
    /// Where the recorder's own kernel code begins.
    pub recorder: FxHashSet<Address>,
    /// Where a CPU passes from one thread to the next.
    pub switch: Option<Address>,
}

impl KernelSymbols {
    pub fn parse(kallsyms: &[u8]) -> Self {
        let mut parsed = Self::default();
        for line in String::from_utf8_lossy(kallsyms).lines() {
            let mut fields = line.split_ascii_whitespace();
            let address =
                fields.next().and_then(|address| u64::from_str_radix(address, 16).ok()).map(Address);
            let (Some(address), Some("t" | "T" | "w" | "W"), Some(name)) =
                (address, fields.next(), fields.next())
            else {
                continue;
            };
            parsed.entries.extend(entry_of(name).map(|entry| (address, entry)));
            let function = name.split('.').next().filter(|_| !name.contains(".cold"));
            if function
                .is_some_and(|it| RECORDER_FUNCTIONS.contains(&it) || it.starts_with(TRACEPOINT_HANDLERS))
            {
                parsed.recorder.insert(address);
            }
            parsed.switch = parsed.switch.or((name == "__switch_to").then_some(address));
            parsed.symbols.push((address, parsed.text.len()..parsed.text.len() + name.len()));
            parsed.text.push_str(name);
        }
        parsed.symbols.sort_by_key(|symbol| symbol.0);
        parsed
    }

    pub fn entry(&self, address: Address) -> Option<Entry> {
        let inside_stubs =
            || self.around(address).filter(|it| it.2.ends_with("_entries_start")).map(|_| Entry::Interrupt);
        self.entries.get(&address).copied().or_else(inside_stubs)
    }

    /// The start, length and name of the symbol that holds an address. The last one's length is 0.
    pub fn around(&self, address: Address) -> Option<(Address, u64, &str)> {
        let after = self.symbols.partition_point(|symbol| symbol.0 <= address);
        let (start, name) = self.symbols[..after].last()?;
        Some((*start, self.symbols.get(after).map_or(0, |next| next.0.0 - start.0), &self.text[name.clone()]))
    }
}

fn entry_of(name: &str) -> Option<Entry> {
    Some(match name {
        "entry_SYSCALL_64" => Entry::Syscall,
        "entry_SYSCALL_compat" | "entry_SYSENTER_compat" | "entry_INT80_compat" | "asm_int80_emulation" => {
            Entry::CompatSyscall
        }
        "asm_exc_int3" => Entry::Breakpoint,
        "asm_exc_nmi" => Entry::Interrupt,
        _ if name.starts_with("asm_exc_") => Entry::Fault,
        _ if name.starts_with("asm_sysvec_") || name.ends_with("_entries_start") => Entry::Interrupt,
        _ => return None,
    })
}
