//! Follows the timing packets.
//!
//! A TSC packet gives the time-stamp counter, and the TMA after it says where the crystal clock stood then. Each MTC
//! gives 8 bits of the crystal clock, which runs at a fixed ratio to the counter, and so is an exact time too. A CYC
//! counts core cycles, whose rate the latest CBR gives. Those make only an estimate, which the next exact time
//! replaces.

use ptrec_raw::packet::{Packet, PacketReader, find_psb};
use ptrec_raw::{Hardware, Ticks};

use super::rtit_ctl;

/// How many bits of their clock the packets hold.
const TSC_BITS: u32 = 56;
const TMA_BITS: u32 = 16;
const MTC_BITS: u32 = 8;

/// The time stamp counter, as far as the packets so far tell it.
#[derive(Clone, Default)]
pub struct PacketClock {
    /// Ticks near the recording's, for the top byte that TSC packets lack.
    reference: u64,
    mtc_period: u32,
    tsc_per_crystal: (u32, u32),
    nominal_ratio: u8,
    core_ratio: u8,
    /// The latest exact time, and the core cycles since.
    exact: Option<u64>,
    cycles: u64,
    crystal: Option<Crystal>,
}

/// The crystal clock, which MTC packets count.
#[derive(Clone)]
struct Crystal {
    /// The ticks at which `elapsed` was 0.
    origin: u64,
    elapsed: u64,
    /// Its latest reading, of which this many low bits are known.
    reading: u64,
    known_bits: u32,
}

impl PacketClock {
    pub fn new(hardware: Option<&Hardware>, reference: Ticks) -> Self {
        hardware.map_or_else(Self::default, |hardware| Self {
            reference: reference.0,
            mtc_period: rtit_ctl::mtc_period(hardware.config),
            tsc_per_crystal: hardware.tsc_per_crystal,
            nominal_ratio: hardware.nominal_ratio,
            ..Self::default()
        })
    }

    /// The time that a packet shows, if it shows one.
    pub fn follow(&mut self, packet: Packet) -> Option<Ticks> {
        let exact = match packet {
            Packet::Tsc(low) => {
                self.crystal = None;
                // Of all counter values with these low bits, take the one nearest to the reference.
                let spare = u64::BITS - TSC_BITS;
                let distance = (low.wrapping_sub(self.reference) << spare) as i64 >> spare;
                self.reference.checked_add_signed(distance).unwrap_or(low)
            }
            Packet::Tma { crystal, fast_counter } => {
                let origin = self.exact?.saturating_sub(fast_counter.into());
                self.crystal =
                    Some(Crystal { origin, elapsed: 0, reading: crystal.into(), known_bits: TMA_BITS });
                return None;
            }
            Packet::Mtc(payload) => {
                let crystal = self.crystal.as_mut()?;
                let bits = MTC_BITS + self.mtc_period;
                let reading = u64::from(payload) << self.mtc_period;
                // The difference is taken in the bits that both readings have, so that it is right across a wrap.
                crystal.elapsed +=
                    reading.wrapping_sub(crystal.reading) & ((1 << bits.min(crystal.known_bits)) - 1);
                crystal.reading = reading;
                crystal.known_bits = bits;
                let (ticks, crystals) = self.tsc_per_crystal;
                crystal
                    .origin
                    .saturating_add(crystal.elapsed.checked_mul(ticks.into())?.checked_div(crystals.into())?)
            }
            Packet::Cyc(cycles) => {
                self.cycles = self.cycles.saturating_add(cycles);
                return self.estimate().map(Ticks);
            }
            Packet::Cbr(ratio) => {
                // The cycles so far ran at the old rate.
                self.exact = self.estimate().or(self.exact);
                self.cycles = 0;
                self.core_ratio = ratio;
                return None;
            }
            _ => return None,
        };
        self.exact = Some(exact);
        self.cycles = 0;
        Some(Ticks(exact))
    }

    /// Follows all these packets, except for a guest's time stamps, which include its own offset.
    pub fn follow_host(&mut self, bytes: &[u8]) {
        let mut reader = PacketReader::new(bytes, find_psb(bytes).unwrap_or(bytes.len()));
        // In a PSB+ the TSC comes before the PIP that says whose it is, so it may have to be undone.
        let mut before_header = None;
        let mut is_in_guest = false;
        while let Ok(packet) = reader.read() {
            match packet {
                Packet::Psb => before_header = Some(self.clone()),
                Packet::PsbEnd => {
                    if let Some(before) = before_header.take()
                        && is_in_guest
                    {
                        *self = before;
                    }
                }
                Packet::Pip { non_root, .. } => is_in_guest = non_root,
                Packet::Tsc(_) | Packet::Tma { .. } if is_in_guest && before_header.is_none() => {}
                _ => _ = self.follow(packet),
            }
        }
    }

    pub fn now(&self) -> Option<Ticks> {
        self.estimate().or(self.exact).map(Ticks)
    }

    /// Leaves a clock with the same settings that has seen no packet.
    pub fn take(&mut self) -> Self {
        let unset = Self { core_ratio: 0, exact: None, cycles: 0, crystal: None, ..*self };
        std::mem::replace(self, unset)
    }

    fn estimate(&self) -> Option<u64> {
        let ticks =
            self.cycles.checked_mul(self.nominal_ratio.into())?.checked_div(self.core_ratio.into())?;
        self.exact?.checked_add(ticks)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mtc_and_cyc_packets_move_the_time_on_from_a_tsc() {
        let hardware =
            Hardware { config: 3 << 14, nominal_ratio: 20, tsc_per_crystal: (200, 2), ..Hardware::default() };
        let mut clock = PacketClock::new(Some(&hardware), Ticks(1 << 56));
        let packets = [
            Packet::Tsc(5000),
            Packet::Tma { crystal: 0x17fd, fast_counter: 30 },
            Packet::Cbr(40),
            Packet::Mtc(0),
            Packet::Cyc(100),
            Packet::Mtc(1),
        ];
        let times: Vec<u64> =
            packets.into_iter().filter_map(|it| Some(clock.follow(it)?.0 - (1 << 56))).collect();
        assert_eq!(times, [5000, 5270, 5320, 6070]);
    }
}
