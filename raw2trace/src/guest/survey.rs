//! One pass through all packets, before anything is decoded, that finds out whose code each guest's packets ran.
//!
//! Wherever control arrives in a guest, each candidate's code is tried against the packets that follow. The evidence
//! adds up in [`Bindings`], and the answers are read off at the end, when later packets have had their say too.

use std::collections::BTreeSet;

use anyhow::Result;
use ptrec_raw::{SpaceId, StreamOffset};
use ptrec_trace::MachineId;
use rustc_hash::FxHashMap;

use super::bindings::{Binding, Bindings, Candidate, Key};
use crate::decode::{Arrival, GuestContext, Prober};
use crate::memory::EMPTY_SPACE;
use crate::source::{Batches, GuestCode, MachineChange, PacketSource};

/// With page-table isolation, a process has two tables whose addresses differ in this bit.
const PTI_USER_TABLE: u64 = 1 << 12;

/// A guest whose code has been taken into a source.
pub struct Guest {
    pub machine: MachineId,
    pub kernel: SpaceId,
    /// Address spaces of which no two have the same code.
    pub processes: Vec<SpaceId>,
    /// For a memory dump, the space that each page table gives.
    pub by_page_table: FxHashMap<u64, SpaceId>,
}

/// What runs from some point of a stream on, before the answers are known.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Running {
    Host,
    Guest(Binding),
    UnexplainedGuest,
}

#[derive(Clone)]
struct PendingChange {
    period: StreamOffset,
    progress: u32,
    running: Running,
}

/// Every page table that a guest used.
pub fn page_tables(source: &PacketSource) -> Result<Vec<u64>> {
    let mut tables = BTreeSet::new();
    let mut prober = Prober::new(&source.memory, &source.kernels.host);
    for batch in Batches::by_stream(source) {
        prober.visit(&batch?, |_, _, arrival| tables.extend(arrival.guest.map(|guest| guest.page_table)));
    }
    Ok(tables.into_iter().collect())
}

/// Gives each stream's machine changes. `in_vmm` is the machine for guests that no supplied code explains.
pub fn survey(
    source: &PacketSource,
    guests: &[Guest],
    in_vmm: Option<MachineId>,
) -> Result<Vec<Vec<MachineChange>>> {
    let mut bindings = Bindings::default();
    let mut prober = Prober::new(&source.memory, &source.kernels.host);
    let mut pending: Vec<Vec<PendingChange>> = vec![Vec::new(); source.streams.len()];
    for batch in Batches::new(source) {
        let batch = batch?;
        let changes = &mut pending[batch.stream];
        prober.visit(&batch, |prober, period, arrival| {
            let running = match arrival.guest {
                None => Running::Host,
                Some(context) => {
                    let (key, candidates) = candidates(guests, &bindings, context, &arrival);
                    let explains = |candidate: Candidate| prober.explains(candidate.space, &arrival);
                    bindings
                        .observe(key, candidates, explains)
                        .map_or(Running::UnexplainedGuest, Running::Guest)
                }
            };
            if changes.last().map_or(Running::Host, |last| last.running) != running {
                changes.push(PendingChange { period, progress: arrival.cursor.progress(), running });
            }
        });
    }

    let unknown = GuestCode { machine: MachineId(0), spaces: Some([EMPTY_SPACE; 2]) };
    let resolve = |PendingChange { period, progress, running }| {
        let guest = match running {
            Running::Host => None,
            Running::Guest(binding) => Some(bindings.answer(binding).map_or(unknown, |found| GuestCode {
                machine: guests[found.guest].machine,
                spaces: Some([found.space; 2]),
            })),
            Running::UnexplainedGuest => {
                Some(in_vmm.map_or(unknown, |machine| GuestCode { machine, spaces: None }))
            }
        };
        MachineChange { period, progress, guest }
    };
    Ok(pending.into_iter().map(|changes| changes.into_iter().map(resolve).collect()).collect())
}

/// What identifies the code at an arrival in a guest, and the address spaces that it may be in.
fn candidates<'g>(
    guests: &'g [Guest],
    bindings: &Bindings,
    context: GuestContext,
    arrival: &Arrival,
) -> (Key, Box<dyn Iterator<Item = Candidate> + 'g>) {
    let kernel_key = Key { vmcs: context.vmcs, page_table: None };
    let guests = guests.iter().enumerate();
    if arrival.is_kernel {
        return (kernel_key, Box::new(guests.map(|(guest, code)| Candidate { guest, space: code.kernel })));
    }
    // Once its kernel has shown which guest a virtual CPU belongs to, only that guest's processes are tried.
    let known = bindings.current(kernel_key).and_then(|binding| bindings.answer(binding));
    let possible = guests.filter(move |(guest, _)| known.is_none_or(|known| known.guest == *guest));
    let spaces = possible.flat_map(move |(guest, code)| {
        let spaces = code.by_page_table.get(&context.page_table).into_iter().chain(&code.processes);
        spaces.map(move |&space| Candidate { guest, space })
    });
    (Key { page_table: Some(context.page_table & !PTI_USER_TABLE), ..kernel_key }, Box::new(spaces))
}
