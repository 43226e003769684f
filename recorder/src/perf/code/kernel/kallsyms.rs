//! What the running kernel says about its symbols, its modules and its build.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::ops::Range;

use object::LittleEndian;
use object::elf::{ELF_NOTE_GNU, FileHeader64, NT_GNU_BUILD_ID};
use object::read::elf::NoteIterator;
use ptrec_raw::Address;

/// The text of `/proc/kallsyms`.
pub struct Kallsyms(String);

/// One of its lines.
pub struct KallsymsLine<'a> {
    pub address: Address,
    pub is_code: bool,
    pub name: &'a str,
    /// `None` in the kernel's own image.
    pub module: Option<&'a str>,
    line: &'a str,
}

impl From<String> for Kallsyms {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl Kallsyms {
    pub fn read() -> io::Result<Self> {
        fs::read_to_string("/proc/kallsyms").map(Self)
    }

    pub fn symbols(&self) -> impl DoubleEndedIterator<Item = KallsymsLine<'_>> {
        self.0.split_inclusive('\n').filter_map(|line| {
            let mut fields = line.split_ascii_whitespace();
            let address = Address(u64::from_str_radix(fields.next()?, 16).ok()?);
            let is_code = matches!(fields.next()?, "t" | "T" | "w" | "W");
            let name = fields.next()?;
            let module = fields.next().map(|module| module.trim_matches(['[', ']']));
            Some(KallsymsLine { address, is_code, name, module, line })
        })
    }

    /// The symbols of modules and of generated code, which follow those of the kernel's image.
    pub fn outside_image(&self) -> impl Iterator<Item = KallsymsLine<'_>> {
        self.symbols().rev().take_while(|symbol| symbol.module.is_some())
    }

    /// The lines that name code.
    pub fn code_lines(&self) -> String {
        self.symbols().filter(|symbol| symbol.is_code).map(|symbol| symbol.line).collect()
    }

    /// The address of a symbol of the kernel's image.
    pub fn find(&self, name: &str) -> Option<Address> {
        let line_end = self.0.find(&format!(" {name}\n"))?;
        let line_start = self.0[..line_end].rfind('\n').map_or(0, |newline| newline + 1);
        u64::from_str_radix(self.0[line_start..].split(' ').next()?, 16).ok().map(Address)
    }

    /// The addresses of the code of the kernel's image.
    pub fn text(&self) -> io::Result<Range<Address>> {
        let find =
            |name| self.find(name).ok_or_else(|| io::Error::other(format!("/proc/kallsyms has no {name}")));
        Ok(find("_stext")?..find("_etext")?)
    }
}

/// Whether `/proc/kallsyms` gives us addresses. To others it shows them all as zero.
pub fn shows_addresses() -> bool {
    // Per-CPU variables come first, and the first of them really is at 0.
    const LINES_TO_TRY: usize = 100;
    let Ok(file) = File::open("/proc/kallsyms") else { return false };
    let mut lines = BufReader::new(file).lines().map_while(Result::ok).take(LINES_TO_TRY);
    lines.any(|line| !line.starts_with("0000000000000000"))
}

/// A line of `/proc/modules`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LoadedModule {
    /// Where its code begins.
    pub start: Address,
    /// From Linux 6.4 on, this includes data that lies elsewhere.
    pub size: u64,
    pub name: String,
    pub state: ModuleState,
}

/// A module goes through these in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ModuleState {
    Loading,
    Live,
    Unloading,
}

impl LoadedModule {
    pub fn is_live(&self) -> bool {
        self.state == ModuleState::Live
    }

    /// Whether it was being loaded at some time since this earlier list was read.
    pub fn has_loaded_since(&self, earlier: &[Self]) -> bool {
        // A state that has gone backward means that the module was unloaded, and loaded again at the same address.
        let was_complete = |other: &Self| {
            (other.start, &other.name) == (self.start, &self.name)
                && (ModuleState::Live..=self.state).contains(&other.state)
        };
        !earlier.iter().any(was_complete)
    }
}

/// The kernel's modules, in order of address.
pub fn modules() -> io::Result<Vec<LoadedModule>> {
    let list = match fs::read_to_string("/proc/modules") {
        // The kernel was built without support for modules.
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        list => list?,
    };
    let parse =
        |line| parse_module(line).ok_or_else(|| io::Error::other(format!("/proc/modules says: {line}")));
    let mut modules = list.lines().map(parse).collect::<io::Result<Vec<_>>>()?;
    modules.sort();
    Ok(modules)
}

fn parse_module(line: &str) -> Option<LoadedModule> {
    let [name, size, _users, _dependencies, state, start, ..] = line.split(' ').collect::<Vec<_>>()[..]
    else {
        return None;
    };
    Some(LoadedModule {
        start: Address(u64::from_str_radix(start.strip_prefix("0x")?, 16).ok()?),
        size: size.parse().ok()?,
        name: name.to_owned(),
        state: match state {
            "Loading" => ModuleState::Loading,
            "Live" => ModuleState::Live,
            "Unloading" => ModuleState::Unloading,
            _ => return None,
        },
    })
}

/// The build-id of the kernel's image, if it has one and `/sys` shows it.
pub fn build_id() -> Option<Vec<u8>> {
    const NOTE_ALIGNMENT: u64 = 4;
    let notes = fs::read("/sys/kernel/notes").ok()?;
    let notes = NoteIterator::<FileHeader64<LittleEndian>>::new(LittleEndian, NOTE_ALIGNMENT, &notes).ok()?;
    let mut notes = notes.map_while(Result::ok);
    let note =
        notes.find(|note| note.name() == ELF_NOTE_GNU && note.n_type(LittleEndian) == NT_GNU_BUILD_ID)?;
    Some(note.desc().to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_module_that_was_not_complete_before_counts_as_loaded() {
        let module = |state| parse_module(&format!("msr 12288 0 - {state} 0xffffffffc0649000 (E)")).unwrap();
        for (earlier, now, has_loaded) in [
            ("Live", "Live", false),
            ("Live", "Unloading", false),
            ("Unloading", "Unloading", false),
            ("Loading", "Loading", true),
            ("Loading", "Live", true),
            ("Unloading", "Live", true),
        ] {
            assert_eq!(module(now).has_loaded_since(&[module(earlier)]), has_loaded, "{earlier}, then {now}");
        }
        assert!(module("Live").has_loaded_since(&[]));
    }
}
