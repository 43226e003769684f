//! What the converter reads, in one shape whatever it came from.
//!
//! There are three kinds of input: a [`recording`] of ptrec's, a file of [`perf`]'s, and [`bare`] packets. Each is
//! opened as a [`PacketSource`]. Later stages never ask which kind they have. Where the kinds differ, a stage tests one
//! of the source's [`Capabilities`], which say what its packets and events can be relied on for.

mod addresses;
mod batch;
mod capabilities;
mod packet_clock;
mod packet_source;
mod schedule;
mod stream;
mod task;
mod wall_clock;

pub mod bare;
pub mod kcore;
pub mod perf;
pub mod recording;
pub mod rtit_ctl;

pub use addresses::StoredSpan;
pub use batch::{Batch, BatchEnd, Batches};
pub use capabilities::{Capabilities, Filtering};
pub use packet_clock::PacketClock;
pub use packet_source::{AddressFilter, CodeNames, KeptCode, PacketSource};
pub use stream::{GuestCode, MachineChange, PacketStream, StreamOwner};
pub use task::{Task, TaskId, Turn, TurnEnd};
pub use wall_clock::WallClock;
