//! A QEMU plugin that plays an Intel PT unit, well enough for Linux's own `intel_pt` driver.
//!
//! The driver sees a unit only through CPUID, the `IA32_RTIT_*` registers, the packets in its buffer and an interrupt.
//! So the plugin amends QEMU's results of CPUID, RDMSR and WRMSR, writes packets into the guest's physical memory, and
//! raises an NMI. Neither QEMU nor the guest's kernel is changed, and all of ptrec above the hardware runs as it would
//! on a real machine. Names of registers, bits and packets are those of the chapter "Intel Processor Trace" in
//! volume 3 of Intel's manual.
//!
//! | Module | Job |
//! |---|---|
//! | `plugin` | QEMU's entry point; asks for a callback at each block and at each instruction that matters |
//! | `cpu` | turns those callbacks into retired branches, interrupts and accesses to registers |
//! | `tracer`, `timing` | decide which packets control flow and time make |
//! | `packets`, `overflow` | encode them, or drop them on request |
//! | `output` | writes them through the driver's ToPA tables |
//! | `msr`, `cpuid` | the unit's registers, and the features that it claims |
//! | `address_log` | an independent list of what ran, for tests |
//! | `qemu` | every call into QEMU |
//!
//! The recorder's build script compiles it with plain rustc, so it has no dependencies. It also shares no code with
//! ptrec's own packet writer or decoder, so it cannot share their mistakes. `docs/vm-engine.md` says what is not emulated.
//! Its options are `address-log=FOLDER` and `packets=NAME+NAME...`.

mod address_log;
mod cpu;
mod cpuid;
mod instruction;
mod interrupts;
mod msr;
mod output;
mod overflow;
mod packets;
mod plugin;
mod qemu;
mod timing;
mod tracer;
mod variants;

pub use plugin::qemu_plugin_install;
