//! Gathers what the records of a `perf.data` say. Times stay in perf's clock here.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use ptrec_raw::perf::{Fields, Mmap, PerfRecord, RawRecord, SampleId};
use ptrec_raw::{Address, GapCause, Pid, SpaceId, TaskEvent, TaskEventKind, Ticks, Tid};

use super::abi::{
    PERF_RECORD_AUXTRACE, PERF_RECORD_AUXTRACE_INFO, PERF_RECORD_HEADER_BUILD_ID, PERF_RECORD_ID_INDEX,
};
use super::auxtrace_info::AuxtraceInfo;
use super::binaries::BuildIds;
use super::file::{EventAttr, PerfHeader};
use super::queue::{AuxBuffer, AuxMode, AuxQueue};
use super::traced::{self, ThreadEvidence};
use crate::memory::Content;
use crate::source::{CodeNames, PacketStream, StreamOwner};

/// How the path of the kernel's own mapping begins.
const KERNEL_MAPPING: &[u8] = b"[kernel.kallsyms]";
/// The CPU of an AUX area that belongs to a thread.
const ANY_CPU: u32 = u32::MAX;

/// A mapping of code. Its file is looked for later, when all build-ids are known.
pub struct MappedFile {
    pub length: u64,
    pub offset: u64,
    pub path: Vec<u8>,
    pub build_id: Vec<u8>,
}

/// A `PERF_RECORD_TEXT_POKE`: the kernel changed its own code.
pub struct TextPoke {
    pub time: u64,
    pub address: Address,
    pub old: Vec<u8>,
    pub new: Vec<u8>,
}

/// A `PERF_RECORD_AUX` that reports lost packets.
struct PacketLoss {
    origin: SampleId,
    offset: u64,
    cause: GapCause,
}

/// Whether a CPU's packets can be split into threads. That takes time stamps and switch records.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CpuStreams {
    Splittable,
    Unsplittable,
}

#[derive(Default)]
pub struct Records {
    pub auxtrace_info: Option<AuxtraceInfo>,
    pub build_ids: BuildIds,
    pub kernel_build_id: Option<Vec<u8>>,
    pub events: Vec<TaskEvent<MappedFile>>,
    pub pokes: Vec<TextPoke>,
    pub names: CodeNames,
    pub has_lost_records: bool,
    /// Samples need not name their CPU, but each CPU's event has an id of its own.
    cpu_of_id: BTreeMap<u64, u32>,
    /// The thread that each event was opened for, by the event's id.
    tid_of_id: BTreeMap<u64, Tid>,
    traced: ThreadEvidence,
    queues: BTreeMap<StreamOwner, AuxQueue>,
    /// The packets in samples, from `--aux-sample`.
    samples: Vec<(SampleId, AuxBuffer)>,
    losses: Vec<PacketLoss>,
}

impl Records {
    /// Takes in a record of `file`, and the range of any packets that follow it. `None` if it is too short to be read.
    pub fn add(
        &mut self,
        file: &Content,
        header: &PerfHeader,
        record: RawRecord,
        packets: Range<usize>,
    ) -> Option<()> {
        let mut fields = Fields(record.content);
        match record.kind {
            PERF_RECORD_HEADER_BUILD_ID => self.build_ids.add(record)?,
            PERF_RECORD_ID_INDEX => {
                for _ in 0..fields.u64()? {
                    let [id, _index, cpu, tid] = fields.words()?;
                    self.tid_of_id.insert(id, Tid(tid as i32));
                    if let Ok(cpu) = u32::try_from(cpu) {
                        self.cpu_of_id.insert(id, cpu);
                    }
                }
            }
            PERF_RECORD_AUXTRACE_INFO => self.auxtrace_info = AuxtraceInfo::parse(fields),
            PERF_RECORD_AUXTRACE => {
                let [_size, offset, _reference] = fields.words()?;
                let _index = fields.u32()?;
                let tid = fields.tid()?;
                let cpu = fields.u32()?;
                self.traced.attached.insert(tid);
                let owner = if cpu == ANY_CPU { thread(tid) } else { StreamOwner::Cpu(cpu) };
                let buffer = AuxBuffer { content: Arc::clone(file), range: packets, offset };
                self.queues.entry(owner).or_default().buffers.push(buffer);
            }
            _ => {
                let format = header.layout_of(&record);
                let (mut origin, parsed) = format.parse(record)?;
                if !format.has_cpu() {
                    let id = record.identifier().filter(|_| format.has_identifier());
                    origin.cpu = id.and_then(|id| self.cpu_of_id.get(&id).copied()).unwrap_or(0);
                }
                self.add_kernel_record(file, origin, parsed);
            }
        }
        Some(())
    }

    fn add_kernel_record(&mut self, file: &Content, origin: SampleId, record: PerfRecord) {
        self.traced.seen_running.extend(thread_with_pt_on(origin, &record));
        match record {
            PerfRecord::Mmap(mapping) => self.add_mapping(origin, mapping),
            PerfRecord::Aux { end, flags } if flags.truncated => {
                self.losses.push(PacketLoss { origin, offset: end, cause: GapCause::BufferFull })
            }
            PerfRecord::Aux { end, flags } if flags.partial => {
                self.losses.push(PacketLoss { origin, offset: end, cause: GapCause::Virtualization })
            }
            PerfRecord::Sample(sample) if !sample.aux.is_empty() => {
                self.samples.push((origin, sampled_buffer(file, sample.aux)))
            }
            PerfRecord::Ksymbol { address, length, name } => {
                self.names.add(SpaceId::KERNEL, address, length, name.to_vec())
            }
            PerfRecord::TextPoke { address, old, new } => {
                self.pokes.push(TextPoke { time: origin.time, address, old: old.to_vec(), new: new.to_vec() })
            }
            _ => {
                self.has_lost_records |= record == PerfRecord::Lost;
                self.events.extend(TaskEvent::of_record(Ticks(origin.time), origin, &record));
            }
        }
    }

    fn add_mapping(&mut self, origin: SampleId, mapping: Mmap) {
        let Mmap { pid, tid, address, length, offset, build_id, protection, is_user, path, .. } = mapping;
        if !is_user && path.starts_with(KERNEL_MAPPING) && !build_id.is_empty() {
            self.kernel_build_id = Some(build_id.to_vec());
        }
        if is_user && protection & Mmap::EXECUTE != 0 && !address.is_kernel() {
            let file = MappedFile { length, offset, path: path.to_vec(), build_id: build_id.to_vec() };
            let kind = TaskEventKind::Map(address, file);
            self.events.push(TaskEvent { time: Ticks(origin.time), cpu: origin.cpu, pid, tid, kind });
        }
    }

    /// Makes a stream of each AUX area's packets.
    pub fn take_streams(&mut self, info: &AuxtraceInfo, cpus: CpuStreams) -> Result<Vec<PacketStream>> {
        let has_snapshots = info.takes_snapshots || !self.samples.is_empty();
        let mode = if has_snapshots { AuxMode::Snapshots } else { AuxMode::Continuous };
        self.samples.sort_by_key(|(origin, _)| origin.time);
        for (origin, buffer) in self.samples.drain(..) {
            let owner = match cpus {
                CpuStreams::Splittable => StreamOwner::Cpu(origin.cpu),
                CpuStreams::Unsplittable => thread(origin.tid),
            };
            self.queues.entry(owner).or_default().buffers.push(buffer);
        }
        ensure!(
            !self.queues.is_empty(),
            "it holds no PT packets: nothing ran, or perf was killed before it wrote any"
        );
        for PacketLoss { origin, offset, cause } in self.losses.drain(..) {
            let is_per_thread = self.queues.contains_key(&thread(origin.tid));
            let owner = if is_per_thread { thread(origin.tid) } else { StreamOwner::Cpu(origin.cpu) };
            if let Some(queue) = self.queues.get_mut(&owner) {
                queue.losses.push((offset, cause));
            }
        }
        ensure!(
            cpus == CpuStreams::Splittable
                || !self.queues.keys().any(|owner| matches!(owner, StreamOwner::Cpu(_))),
            "it was recorded per CPU without time stamps or context-switch records, so nothing says which thread ran; \
             record with --per-thread, or on Linux 4.3 or later without tsc=0 and --no-switch-events"
        );
        let queues = std::mem::take(&mut self.queues);
        Ok(queues.into_iter().map(|(owner, queue)| queue.into_stream(owner, mode)).collect())
    }

    /// Removes the switches of threads that perf did not trace.
    pub fn drop_other_threads(&mut self, header: &PerfHeader, pt_event: &EventAttr) {
        let mut evidence = std::mem::take(&mut self.traced);
        evidence.is_inherited = pt_event.is_inherited;
        for (&id, &tid) in &self.tid_of_id {
            if header.event_with_id(id).is_some_and(|event| event.kind == pt_event.kind) {
                evidence.attached.insert(tid);
                evidence.lists_all_attached = true;
            }
        }
        self.events.sort_by_key(|event| event.time);
        traced::drop_other_threads(&mut self.events, evidence);
    }

    /// Whether perf attached to running processes or to CPUs. It then describes their mappings itself, with time 0.
    pub fn has_existing_processes(&self) -> bool {
        self.events.iter().any(|event| matches!(event.kind, TaskEventKind::Map(..)) && event.time == Ticks(0))
    }
}

/// The packets of a sample. They are copied only if they came from a compressed record, and so are not in the file.
fn sampled_buffer(file: &Content, packets: &[u8]) -> AuxBuffer {
    let bytes = (**file).as_ref();
    let start = packets.as_ptr().addr().wrapping_sub(bytes.as_ptr().addr());
    if start < bytes.len() {
        AuxBuffer { content: Arc::clone(file), range: start..start + packets.len(), offset: 0 }
    } else {
        AuxBuffer { content: Arc::new(packets.to_vec()), range: 0..packets.len(), offset: 0 }
    }
}

/// The thread in which a record shows that PT was on, if it does.
fn thread_with_pt_on(origin: SampleId, record: &PerfRecord) -> Option<Tid> {
    match record {
        PerfRecord::ItraceStart { tid, .. } => Some(*tid),
        PerfRecord::Aux { .. } => Some(origin.tid),
        PerfRecord::Sample(sample) if !sample.aux.is_empty() => Some(origin.tid),
        _ => None,
    }
}

/// A thread whose process is not known yet.
fn thread(tid: Tid) -> StreamOwner {
    StreamOwner::Thread(Pid(0), tid)
}
