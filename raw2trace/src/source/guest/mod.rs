//! The code of virtual machines that a host's streams run into.

mod dump;
mod eras;
mod survey;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ptrec_raw::{SpaceId, StreamOffset};
use ptrec_trace::MachineId;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Source, kcore, recording};
use crate::memory::{KernelSymbols, NOWHERE, SpaceDraft};

/// A value of `--guest`.
#[derive(Clone, Debug)]
pub struct Supplied {
    name: String,
    path: PathBuf,
}

impl Supplied {
    /// `[NAME=]PATH`. Without a name, the guest has that of its file or folder.
    pub fn parse(text: &OsStr) -> Self {
        let (whole, bytes) = (Path::new(text), text.as_bytes());
        match bytes.iter().position(|byte| *byte == b'=').filter(|_| !whole.exists()) {
            Some(at) => Self {
                name: String::from_utf8_lossy(&bytes[..at]).trim().to_owned(),
                path: OsStr::from_bytes(&bytes[at + 1..]).into(),
            },
            None => Self {
                name: whole.file_stem().unwrap_or("guest".as_ref()).to_string_lossy().into_owned(),
                path: whole.into(),
            },
        }
    }
}

/// From this point of a stream on, a guest runs, or else the host.
#[derive(Clone, Copy, Debug)]
pub struct Shift {
    /// The PSB before it.
    pub segment: StreamOffset,
    /// How many outcomes and targets lie between.
    pub progress: u32,
    pub guest: Option<GuestCode>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GuestCode {
    /// The host, where no guest's code explains the packets.
    pub machine: MachineId,
    /// The user's and the kernel's code, or none where it is the VMM's own.
    pub spaces: Option<[SpaceId; 2]>,
}

/// A guest whose code has been taken into a source.
struct Guest {
    machine: MachineId,
    kernel: SpaceId,
    /// Address spaces of which no two have the same code.
    processes: Vec<SpaceId>,
    /// For a memory dump, the space that each page table gives.
    by_page_table: FxHashMap<u64, SpaceId>,
}

/// Adds guests' code, and works out where in the streams which of it ran.
pub fn add(source: &mut Source, supplied: &[Supplied], is_in_vmm: bool) -> Result<()> {
    let mut guests = Vec::new();
    for Supplied { name, path } in supplied {
        let is_free =
            !name.is_empty() && !name.eq_ignore_ascii_case("host") && !source.info.guests.contains(name);
        ensure!(is_free, "a guest cannot be named {name:?}; give each its own name, as --guest NAME=PATH");
        guests.push(load(source, name, path).with_context(|| format!("--guest {}", path.display()))?);
    }
    let in_vmm = is_in_vmm.then(|| add_machine(source, "guest", KernelSymbols::default()));
    if !source.guests.is_empty() {
        let shifts = survey::survey(source, &guests, in_vmm)?;
        source.streams.iter_mut().zip(shifts).for_each(|(stream, shifts)| stream.shifts = shifts);
    }
    Ok(())
}

fn add_machine(source: &mut Source, name: &str, symbols: KernelSymbols) -> MachineId {
    source.info.guests.push(name.to_owned());
    source.guests.push(symbols);
    MachineId(source.guests.len() as u32)
}

fn load(source: &mut Source, name: &str, path: &Path) -> Result<Guest> {
    let (mut own, mut page_tables) = (Source::default(), Vec::new());
    if ptrec_raw::try_is_recording(path)? {
        own = recording::open(path)?;
    } else if path.is_dir() {
        let folder = Some(path.join("kcore_dir")).filter(|folder| folder.is_dir()).unwrap_or(path.to_owned());
        let (symbols, layers) = kcore::read(&folder)?;
        own.kernel = symbols;
        own.memory.add(SpaceId::KERNEL, SpaceDraft { layers, changes: Vec::new() });
    } else {
        page_tables = survey::page_tables(source)?;
        own.memory = dump::read(path, &page_tables)?;
    }
    let machine = add_machine(source, name, own.kernel);
    let mut guest =
        Guest { machine, kernel: NOWHERE, processes: Vec::new(), by_page_table: FxHashMap::default() };
    let mut layouts = FxHashSet::default();
    for (former, space) in source.memory.add_guest(own.memory, machine) {
        source.names.extend(own.names.remove(&former).map(|names| (space, names)));
        if former == SpaceId::KERNEL {
            guest.kernel = space;
        } else if let Some(table) = page_tables.get(former.0 as usize) {
            guest.by_page_table.insert(*table, space);
        } else if layouts.insert(source.memory.layout(space)) {
            guest.processes.push(space);
        }
    }
    Ok(guest)
}
