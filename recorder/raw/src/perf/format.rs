//! Parsing a record by the attributes of its event. Fields are read in the order of `enum perf_event_type`'s comments.

use perf_event_open_sys::bindings::*;

use super::fields::Fields;
use super::record::{AuxFlags, Mmap, PerfRecord, RawRecord, Sample, SampleId};
use crate::Address;

/// Nearly every field takes 64 bits.
const WORD: u64 = 8;

/// The fields of `struct sample_id`, which ends every record but a sample. Each takes one word.
const SAMPLE_ID_FIELDS: perf_event_sample_format = PERF_SAMPLE_TID
    | PERF_SAMPLE_TIME
    | PERF_SAMPLE_ID
    | PERF_SAMPLE_STREAM_ID
    | PERF_SAMPLE_CPU
    | PERF_SAMPLE_IDENTIFIER;

/// A sample's one-word fields between the user's stack and the interrupted registers.
const FIELDS_BEFORE_REGS_INTR: perf_event_sample_format =
    PERF_SAMPLE_WEIGHT | PERF_SAMPLE_WEIGHT_STRUCT | PERF_SAMPLE_DATA_SRC | PERF_SAMPLE_TRANSACTION;

/// Its one-word fields between those registers and the AUX data.
const FIELDS_BEFORE_AUX: perf_event_sample_format =
    PERF_SAMPLE_PHYS_ADDR | PERF_SAMPLE_CGROUP | PERF_SAMPLE_DATA_PAGE_SIZE | PERF_SAMPLE_CODE_PAGE_SIZE;

/// The members of an event's `perf_event_attr` that shape its records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RecordFormat {
    /// `PERF_SAMPLE_*` bits.
    pub sample_type: u64,
    /// Whether records other than samples end in a [`SampleId`].
    pub sample_id_all: bool,
    /// `PERF_FORMAT_*` bits.
    pub read_format: u64,
    /// `PERF_SAMPLE_BRANCH_*` bits.
    pub branch_sample_type: u64,
    /// The user registers in a sample, with a bit for each `PERF_REG_X86_*`.
    pub sample_regs_user: u64,
    /// The interrupted registers in a sample, likewise.
    pub sample_regs_intr: u64,
}

impl RecordFormat {
    /// Whether every record has a time.
    pub fn has_time(&self) -> bool {
        self.sample_id_all && self.has(PERF_SAMPLE_TIME)
    }

    /// Whether a [`SampleId`] names its CPU.
    pub fn has_cpu(&self) -> bool {
        self.has(PERF_SAMPLE_CPU)
    }

    /// Whether [`RawRecord::identifier`] is meaningful.
    pub fn has_identifier(&self) -> bool {
        self.has(PERF_SAMPLE_IDENTIFIER)
    }

    /// Parses a record. Gives `None` for one that is malformed, or of a type that [`PerfRecord`] does not have.
    pub fn parse<'a>(&self, raw: RawRecord<'a>) -> Option<(SampleId, PerfRecord<'a>)> {
        if raw.kind == PERF_RECORD_SAMPLE {
            let mut fields = Fields(raw.content);
            fields.skip(self.bytes_of(PERF_SAMPLE_IDENTIFIER | PERF_SAMPLE_IP))?;
            let id = self.sample_id(&mut fields, self.bytes_of(PERF_SAMPLE_ADDR))?;
            return Some((id, PerfRecord::Sample(self.sample(fields)?)));
        }
        let id = if self.sample_id_all {
            let start = raw.content.len().checked_sub(self.bytes_of(SAMPLE_ID_FIELDS))?;
            self.sample_id(&mut Fields(&raw.content[start..]), 0)?
        } else {
            SampleId::default()
        };
        Some((id, sideband_record(raw)?))
    }

    fn has(&self, field: perf_event_sample_format) -> bool {
        self.sample_type & u64::from(field) != 0
    }

    /// The space that those of these one-word fields take which the event has.
    fn bytes_of(&self, fields: perf_event_sample_format) -> usize {
        (WORD * count_bits(self.sample_type, fields)) as usize
    }

    /// A sample has these fields in the order of `struct sample_id`, but may have a data address after the time.
    fn sample_id(&self, fields: &mut Fields, bytes_after_time: usize) -> Option<SampleId> {
        let mut id = SampleId::default();
        if self.has(PERF_SAMPLE_TID) {
            id.pid = fields.pid()?;
            id.tid = fields.tid()?;
        }
        if self.has(PERF_SAMPLE_TIME) {
            id.time = fields.u64()?;
        }
        fields.skip(bytes_after_time + self.bytes_of(PERF_SAMPLE_ID | PERF_SAMPLE_STREAM_ID))?;
        if self.has(PERF_SAMPLE_CPU) {
            // The upper half is reserved.
            id.cpu = fields.u64()? as u32;
        }
        Some(id)
    }

    /// Parses what follows a sample's CPU.
    fn sample<'a>(&self, mut fields: Fields<'a>) -> Option<Sample<'a>> {
        let mut sample = Sample::default();
        fields.skip(self.bytes_of(PERF_SAMPLE_PERIOD))?;
        if self.has(PERF_SAMPLE_READ) {
            self.skip_counter_values(&mut fields)?;
        }
        if self.has(PERF_SAMPLE_CALLCHAIN) {
            sample.call_chain = Fields(fields.counted(WORD)?);
        }
        if self.has(PERF_SAMPLE_RAW) {
            let length = fields.u32()?;
            sample.raw = fields.items(length.into(), 1)?;
        }
        if self.has(PERF_SAMPLE_BRANCH_STACK) {
            self.skip_branch_stack(&mut fields)?;
        }
        if self.has(PERF_SAMPLE_REGS_USER) {
            sample.user_registers = registers(&mut fields, self.sample_regs_user)?;
        }
        if self.has(PERF_SAMPLE_STACK_USER) {
            sample.user_stack = user_stack(&mut fields)?;
        }
        fields.skip(self.bytes_of(FIELDS_BEFORE_REGS_INTR))?;
        if self.has(PERF_SAMPLE_REGS_INTR) {
            registers(&mut fields, self.sample_regs_intr)?;
        }
        if self.has(PERF_SAMPLE_AUX) {
            sample.aux = fields.skip(self.bytes_of(FIELDS_BEFORE_AUX))?.counted(1)?;
        }
        Some(sample)
    }

    /// Passes over a `struct read_format`.
    fn skip_counter_values(&self, fields: &mut Fields) -> Option<()> {
        let is_group = self.read_format & u64::from(PERF_FORMAT_GROUP) != 0;
        let counters = if is_group { fields.u64()? } else { 1 };
        let times =
            count_bits(self.read_format, PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING);
        let words_per_counter = 1 + count_bits(self.read_format, PERF_FORMAT_ID | PERF_FORMAT_LOST);
        fields.items(times, WORD)?;
        fields.items(counters, WORD * words_per_counter)?;
        Some(())
    }

    fn skip_branch_stack(&self, fields: &mut Fields) -> Option<()> {
        let branches = fields.u64()?;
        fields.items(count_bits(self.branch_sample_type, PERF_SAMPLE_BRANCH_HW_INDEX), WORD)?;
        let counters = count_bits(self.branch_sample_type, PERF_SAMPLE_BRANCH_COUNTERS);
        fields.items(branches, size_of::<perf_branch_entry>() as u64 + WORD * counters)?;
        Some(())
    }
}

/// How many of the bits of `mask` are set in `flags`.
fn count_bits(flags: u64, mask: u32) -> u64 {
    (flags & u64::from(mask)).count_ones().into()
}

/// Takes a sample's registers. A kernel thread has no user registers, and then only the ABI's word is there.
fn registers<'a>(fields: &mut Fields<'a>, mask: u64) -> Option<Fields<'a>> {
    let abi = fields.u64()?;
    let count = if abi == u64::from(PERF_SAMPLE_REGS_ABI_NONE) { 0 } else { mask.count_ones() };
    fields.items(count.into(), WORD).map(Fields)
}

/// Takes a sample's stack. Unless its space is empty, a word follows that says how much of the space was filled.
fn user_stack<'a>(fields: &mut Fields<'a>) -> Option<&'a [u8]> {
    let space = fields.counted(1)?;
    if space.is_empty() {
        return Some(space);
    }
    space.get(..usize::try_from(fields.u64()?).ok()?)
}

/// Parses a record that is not a sample. Its fields are the same whatever the event.
fn sideband_record(raw: RawRecord) -> Option<PerfRecord> {
    let mut fields = Fields(raw.content);
    Some(match raw.kind {
        PERF_RECORD_MMAP | PERF_RECORD_MMAP2 => PerfRecord::Mmap(mmap(raw)?),
        PERF_RECORD_LOST => PerfRecord::Lost,
        PERF_RECORD_COMM => PerfRecord::Comm {
            pid: fields.pid()?,
            tid: fields.tid()?,
            name: fields.text(),
            is_exec: raw.has_misc(PERF_RECORD_MISC_COMM_EXEC),
        },
        PERF_RECORD_EXIT => {
            let pid = fields.pid()?;
            let _parent = fields.pid()?;
            PerfRecord::Exit { pid, tid: fields.tid()? }
        }
        PERF_RECORD_FORK => PerfRecord::Fork {
            pid: fields.pid()?,
            parent: fields.pid()?,
            tid: fields.tid()?,
            parent_thread: fields.tid()?,
        },
        PERF_RECORD_AUX => {
            let [offset, size, flags] = fields.words()?;
            let flags = AuxFlags {
                truncated: flags & u64::from(PERF_AUX_FLAG_TRUNCATED) != 0,
                partial: flags & u64::from(PERF_AUX_FLAG_PARTIAL) != 0,
            };
            PerfRecord::Aux { end: offset.checked_add(size)?, flags }
        }
        PERF_RECORD_ITRACE_START => PerfRecord::ItraceStart { pid: fields.pid()?, tid: fields.tid()? },
        PERF_RECORD_SWITCH | PERF_RECORD_SWITCH_CPU_WIDE => {
            if raw.has_misc(PERF_RECORD_MISC_SWITCH_OUT) {
                PerfRecord::SwitchOut { preempted: raw.has_misc(PERF_RECORD_MISC_SWITCH_OUT_PREEMPT) }
            } else {
                PerfRecord::SwitchIn
            }
        }
        PERF_RECORD_KSYMBOL => {
            let address = Address(fields.u64()?);
            let length = fields.u32()?.into();
            let _ksym_type = fields.u16()?;
            if u32::from(fields.u16()?) & PERF_RECORD_KSYMBOL_FLAGS_UNREGISTER != 0 {
                return None;
            }
            PerfRecord::Ksymbol { address, length, name: fields.text() }
        }
        PERF_RECORD_TEXT_POKE => {
            let address = Address(fields.u64()?);
            let old_length = fields.u16()?.into();
            let new_length = fields.u16()?.into();
            PerfRecord::TextPoke { address, old: fields.bytes(old_length)?, new: fields.bytes(new_length)? }
        }
        _ => return None,
    })
}

fn mmap(raw: RawRecord) -> Option<Mmap> {
    /// `PERF_RECORD_MMAP2` identifies the file by a union of this size.
    const FILE_ID_BYTES: usize = 24;
    /// One of its forms has the device's major and minor number, and then the inode.
    const INODE_OFFSET: usize = 8;
    /// The other has the build-id's length in one byte, padding, and then the build-id.
    const BUILD_ID_OFFSET: usize = 4;
    const MAP_SHARED: u32 = 1;

    let mut fields = Fields(raw.content);
    let pid = fields.pid()?;
    let tid = fields.tid()?;
    let [address, length, offset] = fields.words()?;
    let is_data = raw.has_misc(PERF_RECORD_MISC_MMAP_DATA);
    let mut mmap = Mmap {
        pid,
        tid,
        address: Address(address),
        length,
        offset,
        inode: 0,
        build_id: &[],
        protection: if is_data { Mmap::READ } else { Mmap::READ | Mmap::EXECUTE },
        is_shared: false,
        is_user: u32::from(raw.misc) & PERF_RECORD_MISC_CPUMODE_MASK == PERF_RECORD_MISC_USER,
        path: &[],
    };
    if raw.kind == PERF_RECORD_MMAP2 {
        let file_id = fields.bytes(FILE_ID_BYTES)?;
        if raw.has_misc(PERF_RECORD_MISC_MMAP_BUILD_ID) {
            mmap.build_id = file_id[BUILD_ID_OFFSET..].get(..file_id[0].into())?;
        } else {
            mmap.inode = Fields(&file_id[INODE_OFFSET..]).u64()?;
        }
        // Old versions of perf leave the protection out of the records that they make up.
        let protection = fields.u32()?;
        if protection != 0 {
            mmap.protection = protection;
        }
        mmap.is_shared = fields.u32()? & MAP_SHARED != 0;
    }
    mmap.path = fields.text();
    Some(mmap)
}
