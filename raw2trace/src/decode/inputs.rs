//! The parts of a source that decoding needs.

use crate::memory::{Kernels, Memory};
use crate::source::{AddressFilter, Capabilities, PacketSource, PacketStream};

#[derive(Clone, Copy)]
pub struct DecodeInputs<'s> {
    pub capabilities: &'s Capabilities,
    pub streams: &'s [PacketStream],
    pub memory: &'s Memory,
    pub kernels: &'s Kernels,
    pub address_filters: &'s [AddressFilter],
}

impl<'s> DecodeInputs<'s> {
    pub fn of(source: &'s PacketSource) -> Self {
        Self {
            capabilities: &source.capabilities,
            streams: &source.streams,
            memory: &source.memory,
            kernels: &source.kernels,
            address_filters: &source.address_filters,
        }
    }

    /// Whether the code of any guest was supplied.
    pub fn has_guests(&self) -> bool {
        !self.kernels.guests.is_empty()
    }
}
