//! Timing packets. Time is the guest's time stamp counter, which runs on while QEMU translates or waits for a core.
//!
//! A real unit writes an MTC packet at the moment when it is due. The plugin runs only at branches, so it writes all
//! that have become due just before the next packet of control flow. That gives the order that a real unit would.

use crate::cpuid::TICKS_PER_CRYSTAL;
use crate::msr::{BUS_RATIO, RtitCtl};
use crate::packets::PacketEncoder;
use crate::qemu;

/// After a longer stall, one TSC packet stands for the MTC packets that are owed.
const MAX_OWED_MTCS: u64 = 32;

pub struct TimingPackets {
    ctl: RtitCtl,
    /// From the host's counter to the guest's. Asking QEMU takes a lock.
    offset: u64,
    /// The latest time that was read. Time never goes back, even if the host moves this thread to another core.
    latest: u64,
    /// The time up to which CYC packets have been written.
    cycles_counted_to: u64,
    /// The crystal clock at the latest MTC packet, in periods of those packets.
    last_mtc: u64,
}

fn host_ticks() -> u64 {
    // SAFETY: every x86-64 CPU has RDTSC.
    unsafe { std::arch::x86_64::_rdtsc() }
}

impl TimingPackets {
    pub fn new(ctl: RtitCtl) -> Self {
        // A pause between the two readings can only make the offset too small.
        let sample = || qemu::guest_ticks().wrapping_sub(host_ticks()) as i64;
        let offset = sample().max(sample()) as u64;
        Self { ctl, offset, latest: 0, cycles_counted_to: 0, last_mtc: 0 }
    }

    #[inline]
    fn read(&mut self) -> u64 {
        self.latest = self.latest.max(host_ticks().wrapping_add(self.offset));
        self.latest
    }

    /// States the whole time with TSC, TMA and CBR, as when tracing is switched on and in a PSB+.
    pub fn tsc_packets(&mut self, packets: &mut PacketEncoder) {
        let now = self.read();
        let crystal = now / TICKS_PER_CRYSTAL;
        if self.ctl.tsc_en() {
            packets.tsc(now);
            if self.ctl.mtc_shift().is_some() {
                packets.tma(crystal, now % TICKS_PER_CRYSTAL);
            }
        }
        packets.cbr(BUS_RATIO);
        if packets.overflow.is_dropping() {
            return;
        }
        self.cycles_counted_to = now;
        self.last_mtc = crystal >> self.ctl.mtc_shift().unwrap_or(0);
    }

    /// Writes the MTC and CYC packets that are due before the next packet.
    #[inline]
    pub fn catch_up(&mut self, packets: &mut PacketEncoder) {
        if self.ctl.mtc_shift().is_none() && self.ctl.cycle_threshold().is_none() {
            return;
        }
        let now = self.read();
        if let Some(shift) = self.ctl.mtc_shift() {
            let due = (now / TICKS_PER_CRYSTAL) >> shift;
            if due - self.last_mtc > MAX_OWED_MTCS {
                self.count_cycles(packets, now);
                return self.tsc_packets(packets);
            }
            while self.last_mtc < due && !packets.overflow.is_dropping() {
                self.last_mtc += 1;
                self.count_cycles(packets, (self.last_mtc << shift) * TICKS_PER_CRYSTAL);
                packets.mtc(self.last_mtc);
            }
        }
        self.count_cycles(packets, now);
    }

    /// The MTC packets of an overflow are lost, while cycles go on counting and give the OVF a CYC packet.
    /// A long stall stays owed, because the 8 bits of the next MTC could not show it.
    pub fn skip_overflow(&mut self, packets: &mut PacketEncoder) {
        let now = self.read();
        if let Some(shift) = self.ctl.mtc_shift() {
            let due = (now / TICKS_PER_CRYSTAL) >> shift;
            if due - self.last_mtc <= MAX_OWED_MTCS {
                self.last_mtc = due;
            }
        }
        self.count_cycles(packets, now);
    }

    #[inline]
    fn count_cycles(&mut self, packets: &mut PacketEncoder, until: u64) {
        let cycles = until.saturating_sub(self.cycles_counted_to);
        if self.ctl.cycle_threshold().is_some_and(|threshold| cycles >= threshold) {
            packets.cyc(cycles);
            if !packets.overflow.is_dropping() {
                self.cycles_counted_to = until;
            }
        }
    }
}
