//! Turns a batch of packets into the path that the thread took.
//!
//! Intel PT records only what the code does not show. A TNT packet holds a bit for each conditional branch: taken or
//! not taken. A TIP gives the target of an indirect branch. A return to where its call was made may be *compressed* to
//! a taken bit. A FUP gives the address at which something asynchronous, such as an interrupt, came. TIP.PGE and
//! TIP.PGD say that tracing began and ended. So decoding means following the code, and taking the next bit or TIP at
//! each branch that needs one.
//!
//! The unit of work is a *PSB period*: the packets from one PSB to the next.
//!
//! | File | Job |
//! |---|---|
//! | `decoder` | takes a batch through the steps below, and chooses the decoder |
//! | `scan`, `tnt`, `ips`, `repeats` | sort a period's packets into TNT bits, TIPs, flow events and annotations |
//! | `walk`, `memo`, `effect`, `return_stack` | our decoder: follows the code, and repeats known runs from a table |
//! | `libipt` | the same job, done by Intel's library |
//! | `follower` | what both decoders share: events, time, guests, loops and gaps |
//! | `scope`, `cache`, `block` | which version of the code applies, and its blocks |
//! | `body`, `slab` | the blocks' instructions, which all workers share |
//! | `path`, `sizes` | the result |
//! | `probe` | tries whether some code could have made some packets |
//! | `verify` | compares the two decoders' paths |
//!
//! `cases/` has examples with code, packets and path side by side. They are the best place to begin.

mod block;
mod body;
mod cache;
#[cfg(test)]
mod cases;
mod cycle;
mod decoder;
mod effect;
mod follower;
mod inputs;
mod ips;
#[cfg_attr(not(feature = "libipt"), path = "libipt/absent.rs")]
mod libipt;
mod memo;
mod path;
mod probe;
mod repeats;
mod return_stack;
mod scan;
mod scope;
mod sizes;
mod slab;
mod synthetic;
mod tnt;
mod verify;
mod walk;

pub use block::Block;
pub use body::{Bodies, Body};
pub use cache::TABLE_LIMIT;
pub use decoder::{BatchDecoder, DecoderKind, DecoderSettings};
pub use inputs::DecodeInputs;
pub use path::{DecodeGap, DecodedPath, Note, NoteKind, PeriodStart, SharedRuns};
pub use probe::{Arrival, Prober};
pub use scan::GuestContext;
pub use sizes::PathSizes;
pub use synthetic::async_disable_at;
