//! The numbers of perf's file format, under the names that they have in perf's sources.
//!
//! Those of the kernel's own records are in `ptrec_raw::perf::bindings`.

pub const MAGIC: &[u8; 8] = b"PERFILE2";

// The kinds of record that perf adds to the kernel's.
pub const PERF_RECORD_HEADER_ATTR: u32 = 64;
pub const PERF_RECORD_HEADER_TRACING_DATA: u32 = 66;
pub const PERF_RECORD_HEADER_BUILD_ID: u32 = 67;
pub const PERF_RECORD_ID_INDEX: u32 = 69;
pub const PERF_RECORD_AUXTRACE_INFO: u32 = 70;
pub const PERF_RECORD_AUXTRACE: u32 = 71;
pub const PERF_RECORD_HEADER_FEATURE: u32 = 80;
pub const PERF_RECORD_COMPRESSED: u32 = 81;
pub const PERF_RECORD_COMPRESSED2: u32 = 83;

// The features: sections that describe the recording.
pub const HEADER_BUILD_ID: u64 = 2;
pub const HEADER_OSRELEASE: u64 = 4;
pub const HEADER_CPUDESC: u64 = 8;
pub const HEADER_CPUID: u64 = 9;
pub const HEADER_CMDLINE: u64 = 11;
pub const HEADER_EVENT_DESC: u64 = 12;
pub const HEADER_AUXTRACE: u64 = 18;

/// The type in a `PERF_RECORD_AUXTRACE_INFO` that is about Intel PT.
pub const PERF_AUXTRACE_INTEL_PT: u32 = 1;
/// In the `misc` field of a build-id's record: the id's length follows it.
pub const PERF_RECORD_MISC_BUILD_ID_SIZE: u16 = 1 << 15;

/// The one-bit fields of `perf_event_attr`, which share a word.
pub mod attr_flag {
    pub const INHERIT: u64 = 1 << 1;
    pub const EXCLUDE_USER: u64 = 1 << 4;
    pub const EXCLUDE_KERNEL: u64 = 1 << 5;
    pub const SAMPLE_ID_ALL: u64 = 1 << 18;
}
