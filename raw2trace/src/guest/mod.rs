//! The code of virtual machines that a host's streams run into.
//!
//! A host's recording holds none of a guest's code, so the user supplies it with `--guest`: a recording made inside the
//! guest, a copy of its `/proc/kcore`, or a dump of its memory. That code becomes further address spaces of the source.
//!
//! The packets name a guest only by its virtual CPU's VMCS, and a process in it only by its CR3. Nothing that the user
//! can supply says which guest or process those values belong to. So before anything is decoded, the [`survey`] tries
//! each candidate's code against the packets. Its result is a list of [machine changes](crate::source::MachineChange)
//! for each stream, which the decoder only looks up. Packets that no candidate explains, or more than one, become a
//! gap: decoding against a guess could put instructions in the trace that never ran.

mod bindings;
mod dump;
mod survey;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ptrec_raw::SpaceId;
use ptrec_trace::MachineId;
use rustc_hash::{FxHashMap, FxHashSet};

use self::survey::Guest;
use crate::memory::{EMPTY_SPACE, KernelSymbols, Memory, SpaceDraft};
use crate::source::{CodeNames, PacketSource, kcore, recording};

/// A value of `--guest`.
#[derive(Clone, Debug)]
pub struct GuestOption {
    name: String,
    path: PathBuf,
}

impl GuestOption {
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

/// Where guests' code comes from.
pub struct GuestCodeSettings {
    pub supplied: Vec<GuestOption>,
    /// Whether a guest that no supplied code explains runs code in the VMM's own memory.
    pub has_code_in_vmm: bool,
}

impl GuestCodeSettings {
    pub fn is_empty(&self) -> bool {
        self.supplied.is_empty() && !self.has_code_in_vmm
    }
}

/// Adds guests' code, and works out where in the streams which of it ran.
pub fn add(source: &mut PacketSource, settings: &GuestCodeSettings) -> Result<()> {
    let mut guests = Vec::new();
    for GuestOption { name, path } in &settings.supplied {
        let is_free =
            !name.is_empty() && !name.eq_ignore_ascii_case("host") && !source.info.guests.contains(name);
        ensure!(is_free, "a guest cannot be named {name:?}; give each its own name, as --guest NAME=PATH");
        let code = read(source, path).with_context(|| format!("--guest {}", path.display()))?;
        guests.push(add_guest(source, name, code));
    }
    let in_vmm = settings.has_code_in_vmm.then(|| add_machine(source, "guest", KernelSymbols::default()));
    if !settings.is_empty() {
        let changes = survey::survey(source, &guests, in_vmm)?;
        for (stream, changes) in source.streams.iter_mut().zip(changes) {
            stream.machine_changes = changes;
        }
    }
    Ok(())
}

/// What one `--guest` supplies, with ids of its own.
#[derive(Default)]
struct SuppliedCode {
    memory: Memory,
    kernel: KernelSymbols,
    names: CodeNames,
    /// For a memory dump, the page table of each user space.
    page_tables: Vec<u64>,
}

fn read(host: &PacketSource, path: &Path) -> Result<SuppliedCode> {
    let mut code = SuppliedCode::default();
    if ptrec_raw::try_is_recording(path)? {
        let PacketSource { memory, kernels, names, .. } = recording::open(path)?;
        code = SuppliedCode { memory, kernel: kernels.host, names, ..code };
    } else if path.is_dir() {
        let folder = Some(path.join("kcore_dir")).filter(|folder| folder.is_dir()).unwrap_or(path.to_owned());
        let (symbols, layers) = kcore::read(&folder)?;
        code.kernel = symbols;
        code.memory.add(SpaceId::KERNEL, SpaceDraft { layers, changes: Vec::new() });
    } else {
        code.page_tables = survey::page_tables(host)?;
        code.memory = dump::read(path, &code.page_tables)?;
    }
    Ok(code)
}

fn add_machine(source: &mut PacketSource, name: &str, symbols: KernelSymbols) -> MachineId {
    source.info.guests.push(name.to_owned());
    source.kernels.guests.push(symbols);
    MachineId(source.kernels.guests.len() as u32)
}

fn add_guest(source: &mut PacketSource, name: &str, mut code: SuppliedCode) -> Guest {
    let machine = add_machine(source, name, code.kernel);
    let mut guest =
        Guest { machine, kernel: EMPTY_SPACE, processes: Vec::new(), by_page_table: FxHashMap::default() };
    let mut layouts = FxHashSet::default();
    for (former, space) in source.memory.add_guest(code.memory, machine) {
        source.names.take_from(&mut code.names, former, space);
        if former == SpaceId::KERNEL {
            guest.kernel = space;
        } else if let Some(table) = code.page_tables.get(former.0 as usize) {
            guest.by_page_table.insert(*table, space);
        } else if layouts.insert(source.memory.layout(space)) {
            // Two candidates with the same code would both explain the packets, and so leave the answer in doubt.
            guest.processes.push(space);
        }
    }
    guest
}
