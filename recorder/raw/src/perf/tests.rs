//! Records are spelled out as perf_event_open(2) gives them, with bare numbers, so that they also check the constants.

use super::*;
use crate::{Address, Pid, Tid};

/// `PERF_SAMPLE_TID`, `TIME` and `CPU`.
const TID_TIME_CPU: u64 = 0x86;
const ID: SampleId = SampleId { pid: Pid(100), tid: Tid(101), time: 5000, cpu: 3 };

/// Bytes that are built field by field.
#[derive(Default)]
struct Bytes(Vec<u8>);

impl Bytes {
    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    fn u16(self, value: u16) -> Self {
        self.raw(&value.to_le_bytes())
    }

    fn u32(self, value: u32) -> Self {
        self.raw(&value.to_le_bytes())
    }

    fn u64(self, value: u64) -> Self {
        self.raw(&value.to_le_bytes())
    }

    /// The `struct sample_id` that parses as [`ID`].
    fn sample_id(self) -> Self {
        self.u32(100).u32(101).u64(5000).u32(3).u32(0)
    }
}

fn fields() -> Bytes {
    Bytes::default()
}

/// Checks the parsed record, and that no shorter part of it makes the parser panic.
#[track_caller]
fn check_with(format: RecordFormat, kind: u32, misc: u16, content: &[u8], expected: Option<PerfRecord>) {
    assert_eq!(format.parse(RawRecord { kind, misc, content }), expected.map(|record| (ID, record)));
    for length in 0..content.len() {
        format.parse(RawRecord { kind, misc, content: &content[..length] });
    }
}

#[track_caller]
fn check(kind: u32, misc: u16, content: Bytes, expected: Option<PerfRecord>) {
    let format = RecordFormat { sample_type: TID_TIME_CPU, sample_id_all: true, ..RecordFormat::default() };
    check_with(format, kind, misc, &content.sample_id().0, expected);
}

#[test]
fn only_a_whole_record_is_taken() {
    let bytes = fields()
        .u32(3) // type
        .u16(0x2000) // misc
        .u16(12) // size, with the header
        .raw(b"abcd")
        .u32(3) // type
        .u16(0) // misc
        .u16(16) // size, of which 4 bytes are missing
        .raw(b"efgh");
    let mut ring = Fields(&bytes.0);
    let first = ring.record().unwrap();
    assert_eq!((first.kind, first.misc, first.content), (3, 0x2000, &b"abcd"[..]));
    assert!(ring.record().is_none());
    assert_eq!(ring.0.len(), 12);
    // A size below the header's own would never advance.
    assert!(Fields(&fields().u32(3).u16(0).u16(0).0).record().is_none());
}

#[test]
fn comm_tells_an_exec_from_a_rename() {
    for (misc, is_exec) in [(0x2000, true), (0, false)] {
        let comm = fields()
            .u32(7) // pid
            .u32(8) // tid
            .raw(b"ls\0\0\0\0\0\0"); // comm
        check(3, misc, comm, Some(PerfRecord::Comm { pid: Pid(7), tid: Tid(8), name: b"ls", is_exec }));
    }
}

#[test]
fn fork_and_exit_have_both_processes_before_both_threads() {
    let task = || {
        fields()
            .u32(1) // pid
            .u32(2) // ppid
            .u32(3) // tid
            .u32(4) // ptid
            .u64(5000) // time
    };
    let fork = PerfRecord::Fork { pid: Pid(1), parent: Pid(2), tid: Tid(3), parent_thread: Tid(4) };
    check(7, 0, task(), Some(fork));
    check(4, 0, task(), Some(PerfRecord::Exit { pid: Pid(1), tid: Tid(3) }));
}

#[test]
fn aux_gives_the_end_of_its_packets() {
    let aux = |offset, flags| {
        fields()
            .u64(offset) // aux_offset
            .u64(0x80) // aux_size
            .u64(flags) // flags
    };
    let parsed = |flags| Some(PerfRecord::Aux { end: 0x1080, flags });
    check(11, 0, aux(0x1000, 1), parsed(AuxFlags { truncated: true, partial: false }));
    check(11, 0, aux(0x1000, 4), parsed(AuxFlags { truncated: false, partial: true }));
    check(11, 0, aux(u64::MAX, 0), None);
}

#[test]
fn a_switch_has_its_direction_in_misc() {
    check(14, 0, fields(), Some(PerfRecord::SwitchIn));
    check(14, 0x2000, fields(), Some(PerfRecord::SwitchOut { preempted: false }));
    let cpu_wide = fields()
        .u32(7) // next_prev_pid
        .u32(8); // next_prev_tid
    check(15, 0x6000, cpu_wide, Some(PerfRecord::SwitchOut { preempted: true }));
}

#[test]
fn mmap2_has_an_inode_or_a_build_id() {
    let mmap2 = |file_id: Bytes| {
        fields()
            .u32(7) // pid
            .u32(8) // tid
            .u64(0x40_0000) // addr
            .u64(0x2000) // len
            .u64(0x1000) // pgoff
            .raw(&file_id.0)
            .u32(7) // prot
            .u32(1) // flags
            .raw(b"/bin/ls\0") // filename
    };
    let parsed = |inode, build_id| {
        Some(PerfRecord::Mmap(Mmap {
            pid: Pid(7),
            tid: Tid(8),
            address: Address(0x40_0000),
            length: 0x2000,
            offset: 0x1000,
            inode,
            build_id,
            protection: Mmap::READ | Mmap::WRITE | Mmap::EXECUTE,
            is_shared: true,
            is_user: true,
            path: b"/bin/ls",
        }))
    };
    let inode = fields()
        .u32(254) // maj
        .u32(1) // min
        .u64(4711) // ino
        .u64(0); // ino_generation
    check(10, 2, mmap2(inode), parsed(4711, &[]));
    let build_id = |size| {
        fields()
            .raw(&[size, 0, 0, 0]) // build_id_size, and reserved bytes
            .raw(&[0xab; 20]) // build_id
    };
    check(10, 0x4002, mmap2(build_id(16)), parsed(0, &[0xab; 16]));
    check(10, 0x4002, mmap2(build_id(21)), None);
}

#[test]
fn the_kernel_reports_patches_and_new_code() {
    let address = Address(0xffff_ffff_c000_0000);
    let text_poke = fields()
        .u64(address.0) // addr
        .u16(1) // old_len
        .u16(2) // new_len
        .raw(&[0xcc, 0x66, 0x90, 0]); // bytes, padded
    check(20, 0, text_poke, Some(PerfRecord::TextPoke { address, old: &[0xcc], new: &[0x66, 0x90] }));
    let ksymbol = |flags| {
        fields()
            .u64(address.0) // addr
            .u32(64) // len
            .u16(1) // ksym_type
            .u16(flags) // flags
            .raw(b"bpf_pro\0") // name
    };
    check(17, 0, ksymbol(0), Some(PerfRecord::Ksymbol { address, length: 64, name: b"bpf_pro" }));
    check(17, 0, ksymbol(1), None);
}

#[test]
fn a_sample_with_every_field_is_read_to_its_end() {
    let format = RecordFormat {
        // All but PERF_SAMPLE_WEIGHT_STRUCT, which excludes PERF_SAMPLE_WEIGHT.
        sample_type: 0xff_ffff,
        sample_id_all: true,
        // PERF_FORMAT_TOTAL_TIME_ENABLED, ID and GROUP.
        read_format: 0b1101,
        // PERF_SAMPLE_BRANCH_HW_INDEX.
        branch_sample_type: 1 << 17,
        sample_regs_user: 0b101,
        sample_regs_intr: 0b111,
    };
    let sample = fields()
        .u64(77) // identifier
        .u64(0x40_1000) // ip
        .u32(100) // pid
        .u32(101) // tid
        .u64(5000) // time
        .raw(&[0xee; 3 * 8]) // addr, id, stream_id
        .u32(3) // cpu
        .u32(0) // res
        .u64(1) // period
        .u64(2) // read_format: nr
        .raw(&[0xee; 5 * 8]) // time_enabled, and each counter's value and id
        .u64(1) // callchain: nr
        .raw(b"callsite")
        .u32(4) // raw: size
        .raw(b"data")
        .u64(1) // branch stack: bnr
        .raw(&[0xee; 4 * 8]) // hw_idx, and the branch's from, to and flags
        .u64(2) // user registers: PERF_SAMPLE_REGS_ABI_64
        .raw(b"rax.....rcx.....")
        .u64(8) // user stack: size
        .raw(b"stack...")
        .u64(5) // dyn_size
        .raw(&[0xee; 3 * 8]) // weight, data_src, transaction
        .u64(0) // interrupted registers: PERF_SAMPLE_REGS_ABI_NONE
        .raw(&[0xee; 4 * 8]) // phys_addr, cgroup, data_page_size, code_page_size
        .u64(8) // aux: size
        .raw(b"packets.");
    let expected = Sample {
        call_chain: Fields(b"callsite"),
        raw: b"data",
        user_registers: Fields(b"rax.....rcx....."),
        user_stack: b"stack",
        aux: b"packets.",
    };
    check_with(format, 9, 0, &sample.0, Some(PerfRecord::Sample(expected)));
    assert_eq!(RawRecord { kind: 9, misc: 0, content: &sample.0 }.identifier(), Some(77));
}
