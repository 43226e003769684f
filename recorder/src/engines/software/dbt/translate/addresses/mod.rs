//! Decides what a fragment logs under `--memory`, and makes the recipe that turns that into address words.
//!
//! Logging an address for every access would slow the program and the packer. But most addresses are a constant, or
//! follow from a register that the fragment has used before. So the planner goes through the instructions in order, and
//! keeps track of how each register relates to what has been logged. It logs a register only when an address needs it
//! and it cannot be derived.

mod arithmetic;
mod known;
mod planner;

pub use planner::{AddressPlan, Logged, Source};
