//! Packets name a virtual CPU and a page table. Which guest and which process those are shows only in whose code
//! explains the packets, so one pass in order tries the candidates before anything is decoded.

use std::collections::BTreeSet;

use anyhow::Result;
use ptrec_trace::MachineId;

use super::eras::{Candidate, Eras};
use super::{Guest, GuestCode, Shift};
use crate::decode::{Arrival, Prober};
use crate::memory::NOWHERE;
use crate::source::{Pieces, Source};

/// With page-table isolation, a process has two tables that differ in this bit.
const ISOLATED: u64 = 1 << 12;

/// Every page table that a guest used.
pub fn page_tables(source: &Source) -> Result<Vec<u64>> {
    let (mut tables, mut prober) = (BTreeSet::new(), Prober::new(source));
    for piece in Pieces::by_stream(source) {
        prober.visit(&piece?, |_, _, arrival| tables.extend(arrival.guest.map(|guest| guest.page_table)));
    }
    Ok(tables.into_iter().collect())
}

/// Gives each stream's shifts. `in_vmm` is the machine for guests that no supplied code explains.
pub fn survey(source: &Source, guests: &[Guest], in_vmm: Option<MachineId>) -> Result<Vec<Vec<Shift>>> {
    let (mut eras, mut prober) = (Eras::default(), Prober::new(source));
    let mut found = vec![Vec::new(); source.streams.len()];
    for piece in Pieces::new(source) {
        let piece = piece?;
        prober.visit(&piece, |prober, segment, arrival: Arrival| {
            let era = arrival.guest.map(|context| {
                let explains = |(_, space): Candidate| prober.explains(space, &arrival);
                if arrival.is_kernel {
                    return eras.place(
                        (context.vmcs, None),
                        guests.iter().map(|it| it.kernel).enumerate(),
                        explains,
                    );
                }
                let known = eras.answer(eras.current((context.vmcs, None)));
                let possible = guests
                    .iter()
                    .enumerate()
                    .filter(|(guest, _)| known.is_none_or(|known| known.0 == *guest));
                let all = possible.flat_map(|(index, guest)| {
                    guest
                        .by_page_table
                        .get(&context.page_table)
                        .into_iter()
                        .chain(&guest.processes)
                        .map(move |space| (index, *space))
                });
                eras.place((context.vmcs, Some(context.page_table & !ISOLATED)), all, explains)
            });
            let shifts: &mut Vec<(_, _, _)> = &mut found[piece.stream];
            if shifts.last().and_then(|last| last.2) != era {
                shifts.push((segment, arrival.cursor.progress(), era));
            }
        });
    }
    let code = |era| match (eras.answer(era), in_vmm) {
        (Some((guest, space)), _) => GuestCode { machine: guests[guest].machine, spaces: Some([space; 2]) },
        (None, Some(machine)) if era.is_none() => GuestCode { machine, spaces: None },
        (None, _) => GuestCode { machine: MachineId(0), spaces: Some([NOWHERE; 2]) },
    };
    let shift =
        |(segment, progress, era): (_, _, Option<_>)| Shift { segment, progress, guest: era.map(code) };
    Ok(found.into_iter().map(|shifts| shifts.into_iter().map(shift).collect()).collect())
}
