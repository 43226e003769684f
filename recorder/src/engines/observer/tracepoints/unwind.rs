//! Unwinds the user stacks in samples, by the unwind tables of the files that their processes have mapped.
//!
//! Each process's mappings of code are followed through the sideband. A file is read only when a frame first lies in
//! it, and is then shared by all processes.

use std::collections::BTreeMap;
use std::ops::Range;

use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{FrameAddress, Unwinder};
use ptrec_raw::perf::{PerfRecord, Sample, SampleId};
use ptrec_raw::{Address, Pid, StackFrame};
use rustc_hash::{FxHashMap, FxHashSet};

use super::elf_file::{SectionBytes, UnwindInfo};
use crate::linux::{Region, procfs};

/// It keeps a hit within the format's limit on a frame of the log.
const MOST_FRAMES: usize = 128;

#[derive(Default)]
pub struct UserStacks {
    processes: FxHashMap<Pid, ProcessCode>,
    /// By inode and path. A file that cannot be used has `None`, so that it is tried only once.
    files: FxHashMap<(u64, Vec<u8>), Option<UnwindInfo>>,
    cache: CacheX86_64,
}

/// A process's mappings of code.
#[derive(Default)]
struct ProcessCode {
    /// Disjoint, by their start.
    regions: BTreeMap<Address, Region>,
    unwinder: UnwinderX86_64<SectionBytes>,
    /// The starts of the regions that have been added to the unwinder.
    in_unwinder: FxHashSet<Address>,
}

impl ProcessCode {
    /// Adds a region, and cuts off the parts of others that it replaces.
    fn map(&mut self, region: &Region) {
        let Range { start, end } = region.range;
        while let Some((_, old)) = self.regions.range(..end).next_back()
            && old.range.end > start
        {
            let old = old.clone();
            self.regions.remove(&old.range.start);
            if self.in_unwinder.remove(&old.range.start) {
                self.unwinder.remove_module(old.range.start.0);
            }
            if old.range.end > end {
                let offset = old.offset.wrapping_add(end.0 - old.range.start.0);
                self.regions.insert(end, Region { range: end..old.range.end, offset, ..old.clone() });
            }
            if old.range.start < start {
                self.regions.insert(old.range.start, Region { range: old.range.start..start, ..old });
            }
        }
        self.regions.insert(start, region.clone());
    }
}

impl UserStacks {
    pub fn mapped(&mut self, pid: Pid, region: &Region) {
        self.processes.entry(pid).or_default().map(region);
    }

    /// Follows execs, forks and exits.
    pub fn follow_processes(&mut self, record: &PerfRecord) {
        match *record {
            PerfRecord::Comm { pid, is_exec: true, .. } => {
                self.processes.remove(&pid);
            }
            PerfRecord::Fork { pid, parent, .. } if pid != parent => {
                let regions =
                    self.processes.get(&parent).map(|code| code.regions.clone()).unwrap_or_default();
                self.processes.insert(pid, ProcessCode { regions, ..ProcessCode::default() });
            }
            // The first thread may end before the others.
            PerfRecord::Exit { pid, tid }
                if pid.0 == tid.0 && procfs::threads(pid).map_or(true, |all| all.len() <= 1) =>
            {
                self.processes.remove(&pid);
            }
            _ => {}
        }
    }

    /// Ends at the first frame that lies in no mapping of code, or beyond the sampled part of the stack.
    pub fn unwind(&mut self, id: SampleId, sample: &Sample) -> Vec<StackFrame> {
        let mut frames = Vec::new();
        let mut sampled_registers = sample.user_registers;
        let Some([bp, sp, ip]) = sampled_registers.words() else { return frames };
        let Some(process) = self.processes.get_mut(&id.pid) else { return frames };
        let mut read_stack = |address: u64| {
            let rest = address.checked_sub(sp).and_then(|offset| sample.user_stack.get(offset as usize..));
            rest.and_then(<[u8]>::first_chunk).map(|word| u64::from_le_bytes(*word)).ok_or(())
        };
        let mut registers = UnwindRegsX86_64::new(ip, sp, bp);
        let mut next = Some(FrameAddress::from_instruction_pointer(ip));
        while let Some(frame) = next
            && frames.len() < MOST_FRAMES
        {
            // For a return address this is one less, because a call may be its function's last instruction.
            let inside = Address(frame.address_for_lookup());
            let Some(region) = region_at(&process.regions, inside) else { break };
            let info = self.files.entry((region.inode, region.path.clone()));
            let info = info.or_insert_with(|| UnwindInfo::of(id.tid, region));
            let file = info.as_ref().and_then(|info| info.mapped_by(region));
            if let Some(file) = file
                && process.in_unwinder.insert(region.range.start)
            {
                process.unwinder.add_module(file.module(region));
            }
            let file_name = region.path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
            frames.push(StackFrame {
                address: Address(frame.address()),
                function: file.and_then(|file| file.function(inside)).unwrap_or_default(),
                module: String::from_utf8_lossy(file_name).into_owned(),
            });
            let caller =
                process.unwinder.unwind_frame(frame, &mut registers, &mut self.cache, &mut read_stack);
            next = caller.ok().flatten().and_then(FrameAddress::from_return_address);
        }
        frames
    }
}

fn region_at(regions: &BTreeMap<Address, Region>, address: Address) -> Option<&Region> {
    let (_, region) = regions.range(..=address).next_back()?;
    region.range.contains(&address).then_some(region)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn region(addresses: Range<u64>, offset: u64, inode: u64) -> Region {
        Region {
            range: Address(addresses.start)..Address(addresses.end),
            readable: true,
            writable: false,
            executable: true,
            shared: false,
            offset,
            inode,
            path: Vec::new(),
        }
    }

    #[test]
    fn a_mapping_in_the_middle_of_another_leaves_both_ends_at_their_offsets() {
        let mut process = ProcessCode::default();
        process.map(&region(0x1000..0x9000, 0x100, 1));
        process.map(&region(0x3000..0x4000, 0, 2));
        assert_eq!(
            process.regions.into_values().collect::<Vec<_>>(),
            [
                region(0x1000..0x3000, 0x100, 1),
                region(0x3000..0x4000, 0, 2),
                region(0x4000..0x9000, 0x3100, 1)
            ]
        );
    }
}
