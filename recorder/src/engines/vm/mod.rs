//! The `vm` engine: the `pt` engine in a QEMU guest whose PT unit is emulated. `docs/vm-engine.md` describes it.
//!
//! It records nothing itself. It starts a guest that sees the user's files, and runs ptrec there with our own command
//! line, so all options of the `pt` engine and the observer apply without being passed on one by one. A run has these
//! steps:
//!
//! 1. QEMU (`qemu`) and a kernel with its modules (`kernel`) are found.
//! 2. Unless the cache has a booted guest (`saved`), one is booted from an `initramfs` whose init is this very program
//!    (`guest`), and saved through QEMU's `monitor`.
//! 3. The saved guest is resumed, with the emulated unit loaded as a plugin (`recorder/emulator/`).
//! 4. The job goes in over a serial port (`channel`). The guest's init mounts the user's files, and starts the recorder.
//! 5. Input, output and signals are carried through that port (`relay`) until the job's status comes back. The
//!    recording is written straight into a shared folder.

mod channel;
mod disk;
pub mod guest;
mod initramfs;
mod kernel;
mod monitor;
mod qemu;
mod relay;
mod runner;
mod saved;
mod settings;

pub use disk::{FileSystem, MOUNT_POINT};
pub use runner::GuestRunner;
pub use settings::{GuestProgram, GuestSettings, JobSettings};
