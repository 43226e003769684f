//! A small `perf.data` about `/program`, in each form that perf writes.

const PT_EVENT: u64 = 8;
const THREAD: u64 = 7 << 32 | 7;
const FILE_HEADER_LENGTH: u64 = 104;
const CPU_MODEL_FEATURE: u64 = 9;
const CPU_MODEL: &[u8] = b"\x14\0\0\0GenuineIntel,6,85,4\0";

pub struct PerfFile {
    attributes: Vec<u8>,
    /// The kernel's records, which perf may compress.
    sideband: Vec<u8>,
    packets: Vec<u8>,
}

fn bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

pub fn record(kind: u64, misc: u64, content: &[u8]) -> Vec<u8> {
    [&bytes(&[kind | misc << 32 | (8 + content.len() as u64) << 48]), content].concat()
}

impl PerfFile {
    pub fn new(packets: &[u8], per_cpu: bool) -> Self {
        let (config, thread_time_and_cpu, flags) = (0x2601, 0x86, 1 << 5 | 1 << 18);
        let attributes = bytes(&[PT_EVENT | 64 << 32, config, 1, thread_time_and_cpu, 0, flags, 0, 0]);
        let stamped = |kind, misc, words: &[u64], text: &[u8], time| {
            record(kind, misc, &[&bytes(words), text, &bytes(&[THREAD, time, 0])].concat())
        };
        let sideband = [
            stamped(3, 1 << 13, &[THREAD], b"program\0", 1),
            stamped(1, 2, &[THREAD, 0x40_0000, 0x1000, 0], b"/program\0\0\0\0\0\0\0\0", 2),
            stamped(12, 0, &[THREAD], b"", 3),
            stamped(14, 0, &[], b"", 4),
            stamped(7, 0, &[7 << 32 | 8, 7 << 32 | 8, 5], b"", 5),
            stamped(17, 0, &[u64::MAX << 20, 16], b"bpf_1\0\0\0", 6),
            stamped(20, 0, &[u64::MAX << 20], b"\x02\0\x02\0\x66\x90\xeb\0", 7),
            stamped(11, 0, &[0, packets.len() as u64, 0], b"", 8),
            stamped(9, 2, &[THREAD, 9, 0], b"", 9),
            stamped(4, 0, &[THREAD, THREAD, 1 << 62], b"", 1 << 62),
        ];
        let settings =
            [1, PT_EVENT, 0, 1, 0, 1, 1 << 10, 1 << 11, 2, 0, per_cpu.into(), 1 << 9, 0, 200, 2, 2, 30, 0];
        let cpu = if per_cpu { 0 } else { u32::MAX.into() };
        let chunk = record(71, 0, &bytes(&[packets.len() as u64, 0, 0, 7 << 32, cpu]));
        let packets = [&record(70, 0, &bytes(&settings)), &chunk, packets].concat();
        Self { attributes, sideband: sideband.concat(), packets }
    }

    pub fn piped(&self) -> Vec<u8> {
        let event = record(64, 0, &[self.attributes.clone(), bytes(&[1])].concat());
        let model = record(80, 0, &[&bytes(&[CPU_MODEL_FEATURE]), CPU_MODEL].concat());
        [b"PERFILE2".as_slice(), &bytes(&[16]), &event, &model, &self.sideband, &self.packets].concat()
    }

    pub fn seekable(&self, compressed: bool) -> Vec<u8> {
        let packed = record(81, 0, &zstd::bulk::compress(&self.sideband, 1).unwrap());
        let records = [if compressed { &packed } else { &self.sideband }.as_slice(), &self.packets].concat();
        let entry = [self.attributes.clone(), bytes(&[0, 0])].concat();
        let (entry_length, length) = (entry.len() as u64, records.len() as u64);
        let start = FILE_HEADER_LENGTH + entry_length;
        let header =
            [FILE_HEADER_LENGTH, entry_length, FILE_HEADER_LENGTH, entry_length, start, length, 0, 0];
        let (features, table) =
            ([1 << CPU_MODEL_FEATURE, 0, 0, 0], [start + length + 16, CPU_MODEL.len() as u64]);
        [b"PERFILE2", &bytes(&header)[..], &bytes(&features), &entry, &records, &bytes(&table), CPU_MODEL]
            .concat()
    }
}
