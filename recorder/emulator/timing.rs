//! Timing packets. Time is the guest's time stamp counter, which runs on while QEMU translates or waits for a core.

use crate::msr::Control;
use crate::packets::Packets;
use crate::qemu;

pub const TICKS_PER_CRYSTAL: u64 = 256;
/// Reported as both the nominal and the current ratio, so that a cycle is a tick.
pub const BUS_RATIO: u8 = 20;
/// After a longer stall, one TSC packet stands for the MTC packets that are owed.
const MAX_OWED_MTCS: u64 = 32;

pub struct Clock {
    control: Control,
    /// From the host's counter to the guest's. Asking QEMU takes a lock.
    offset: u64,
    latest: u64,
    cycles_counted_to: u64,
    last_mtc: u64,
}

fn host_ticks() -> u64 {
    // SAFETY: every x86-64 CPU has RDTSC.
    unsafe { std::arch::x86_64::_rdtsc() }
}

impl Clock {
    pub fn new(control: Control) -> Self {
        // A pause between the two readings can only make the offset too small.
        let sample = || qemu::guest_ticks().wrapping_sub(host_ticks()) as i64;
        let offset = sample().max(sample()) as u64;
        Self { control, offset, latest: 0, cycles_counted_to: 0, last_mtc: 0 }
    }

    #[inline]
    fn read(&mut self) -> u64 {
        self.latest = self.latest.max(host_ticks().wrapping_add(self.offset));
        self.latest
    }

    /// States the whole time, as when tracing is switched on and in a PSB+.
    pub fn stamp(&mut self, packets: &mut Packets) {
        let now = self.read();
        let crystal = now / TICKS_PER_CRYSTAL;
        if self.control.stamps_time() {
            packets.tsc(now);
            if self.control.mtc_shift().is_some() {
                packets.tma(crystal, now % TICKS_PER_CRYSTAL);
            }
        }
        packets.cbr(BUS_RATIO);
        if packets.overflow.is_dropping() {
            return;
        }
        self.cycles_counted_to = now;
        self.last_mtc = crystal >> self.control.mtc_shift().unwrap_or(0);
    }

    /// Writes the MTC and CYC packets that are due before the next packet.
    #[inline]
    pub fn catch_up(&mut self, packets: &mut Packets) {
        if self.control.mtc_shift().is_none() && self.control.cycle_threshold().is_none() {
            return;
        }
        let now = self.read();
        if let Some(shift) = self.control.mtc_shift() {
            let due = (now / TICKS_PER_CRYSTAL) >> shift;
            if due - self.last_mtc > MAX_OWED_MTCS {
                self.count_cycles(packets, now);
                return self.stamp(packets);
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
    pub fn skip_overflow(&mut self, packets: &mut Packets) {
        let now = self.read();
        if let Some(shift) = self.control.mtc_shift() {
            let due = (now / TICKS_PER_CRYSTAL) >> shift;
            if due - self.last_mtc <= MAX_OWED_MTCS {
                self.last_mtc = due;
            }
        }
        self.count_cycles(packets, now);
    }

    #[inline]
    fn count_cycles(&mut self, packets: &mut Packets, until: u64) {
        let cycles = until.saturating_sub(self.cycles_counted_to);
        if self.control.cycle_threshold().is_some_and(|threshold| cycles >= threshold) {
            packets.cyc(cycles);
            if !packets.overflow.is_dropping() {
                self.cycles_counted_to = until;
            }
        }
    }
}
