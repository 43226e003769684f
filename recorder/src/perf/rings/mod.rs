//! Events' ring buffers: mapping and emptying them, choosing their sizes, and waiting until one fills.

mod budget;
mod buffer;
mod poller;

pub use budget::{RingBudget, RingSizes, SMALLEST_AUX_AREA};
pub use buffer::{AuxArea, DataRing};
pub use poller::{Poller, is_hung_up};
