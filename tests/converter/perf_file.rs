//! Writes a `perf.data` of one CPU in perf's pipe format, as `perf record -e intel_pt//u ./program` does for root.

/// The bits of the PT event's `config` that perf sets by default: pt, mtc, tsc and branch.
pub const DEFAULT_CONFIG: u64 = 1 | 1 << 9 | 1 << 10 | 1 << 13;
// Flags of an event's attributes.
pub const INHERIT: u64 = 1 << 1;
pub const EXCLUDE_USER: u64 = 1 << 4;
const EXCLUDE_KERNEL: u64 = 1 << 5;
const SAMPLE_ID_ALL: u64 = 1 << 18;
// Features of the header.
pub const KERNEL_RELEASE: u64 = 4;

const PT_TYPE: u64 = 8;
/// The PT event has an id for each thread that it is opened for.
const PT_IDS: [u64; 2] = [1, 2];
const SAMPLE_TID_TIME_AND_CPU: u64 = 1 << 1 | 1 << 2 | 1 << 7;

#[derive(Clone, Copy)]
enum Kind {
    Mmap = 1,
    Lost = 2,
    Comm = 3,
    Fork = 7,
    Aux = 11,
    SwitchCpuWide = 15,
    Attributes = 64,
    IdIndex = 69,
    AuxtraceInfo = 70,
    Auxtrace = 71,
    Feature = 80,
}

// Bits of a record's `misc`.
const USER: u64 = 2;
const EXEC_OR_SWITCH_OUT: u64 = 1 << 13;

/// Records follow in the order of the calls, each ten ticks after the one before. All threads lead a process.
pub struct PerfFile {
    pub bytes: Vec<u8>,
    pub time: u64,
    running: i32,
}

fn pair(low: i32, high: i32) -> u64 {
    u64::from(low.cast_unsigned()) | u64::from(high.cast_unsigned()) << 32
}

fn bytes_of(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn padded(text: &str) -> Vec<u8> {
    let mut bytes = text.as_bytes().to_vec();
    bytes.resize((bytes.len() + 1).next_multiple_of(8), 0);
    bytes
}

impl PerfFile {
    pub fn new(config: u64, flags: u64, filter: &str) -> Self {
        let mut file = Self { bytes: [b"PERFILE2".to_vec(), bytes_of(&[16])].concat(), time: 0, running: 0 };
        let flags = flags | EXCLUDE_KERNEL | SAMPLE_ID_ALL;
        let event = [PT_TYPE | 64 << 32, config, 1, SAMPLE_TID_TIME_AND_CPU, 0, flags, 0, 0];
        file.record(Kind::Attributes, 0, &[bytes_of(&event), bytes_of(&PT_IDS)].concat());
        // perf's time equals the time-stamp counter, and switches are reported for all threads.
        let settings = [1, PT_TYPE, 0, 1, 0, 1, 1 << 10, 1 << 11, 3, 0, 1, 1 << 9, 0, 200, 2, 2, 30];
        let filter_length = bytes_of(&[filter.len() as u64]);
        file.record(Kind::AuxtraceInfo, 0, &[bytes_of(&settings), filter_length, padded(filter)].concat());
        file
    }

    fn record(&mut self, kind: Kind, misc: u64, content: &[u8]) {
        self.bytes.extend(bytes_of(&[kind as u64 | misc << 32 | (8 + content.len() as u64) << 48]));
        self.bytes.extend(content);
    }

    fn kernel_record(&mut self, kind: Kind, misc: u64, words: &[u64], text: &[u8]) {
        self.time += 10;
        let stamp = bytes_of(&[pair(self.running, self.running), self.time, 0]);
        self.record(kind, misc, &[&bytes_of(words), text, &stamp].concat());
    }

    pub fn feature(&mut self, feature: u64, text: &str) {
        let text = padded(text);
        let length = (text.len() as u32).to_le_bytes();
        self.record(Kind::Feature, 0, &[bytes_of(&[feature]).as_slice(), &length, &text].concat());
    }

    /// Says that the PT event was opened for these threads.
    pub fn attached_to(&mut self, tids: &[i32]) {
        for (id, &tid) in PT_IDS.into_iter().zip(tids) {
            self.record(Kind::IdIndex, 0, &bytes_of(&[1, id, 0, 0, i64::from(tid).cast_unsigned()]));
        }
    }

    pub fn switch_to(&mut self, next: i32) {
        let previous = self.running;
        self.kernel_record(Kind::SwitchCpuWide, EXEC_OR_SWITCH_OUT, &[pair(next, next)], &[]);
        self.running = next;
        self.kernel_record(Kind::SwitchCpuWide, 0, &[pair(previous, previous)], &[]);
    }

    /// The running thread begins a program that is one page of code.
    pub fn exec(&mut self, path: &str, address: u64) {
        let thread = pair(self.running, self.running);
        self.kernel_record(Kind::Comm, EXEC_OR_SWITCH_OUT, &[thread], &padded("program"));
        self.kernel_record(Kind::Mmap, USER, &[thread, address, 0x1000, 0], &padded(path));
    }

    pub fn fork(&mut self, child: i32) {
        let ids = pair(child, self.running);
        self.kernel_record(Kind::Fork, 0, &[ids, ids, self.time], &[]);
    }

    pub fn lose_records(&mut self) {
        self.kernel_record(Kind::Lost, 0, &[PT_IDS[0], 1], &[]);
    }

    /// Adds the file's only packets, as those of the event for `tid`. If the buffer `is_full`, later ones are lost.
    pub fn packets(&mut self, tid: i32, packets: &[u8], is_full: bool) {
        self.kernel_record(Kind::Aux, 0, &[0, packets.len() as u64, is_full.into()], &[]);
        self.record(Kind::Auxtrace, 0, &bytes_of(&[packets.len() as u64, 0, 0, pair(0, tid), 0]));
        self.bytes.extend(packets);
    }
}
