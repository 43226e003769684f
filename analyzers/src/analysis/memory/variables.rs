//! Where global and static variables lie in each process, and what the names that users type stand for.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Result, bail};
use ptrec_cli::printable;
use ptrec_trace::{Address, DataSymbol, ModuleId, Trace, demangle};
use rustc_hash::{FxHashMap, FxHashSet};

use super::spaces::{AddressSpaces, SpaceId};
use super::variable_names::{fits_symbol, source_name, split_file};
use crate::Functions;
use crate::code::Image;
use crate::filter::Pattern;

/// An error lists no more of the variables that share a name.
const MOST_LISTED: usize = 8;

pub struct Variables<'a> {
    images: &'a [Image],
    spaces: &'a AddressSpaces,
    /// Each image's, in order of address.
    symbols: Vec<Vec<DataSymbol>>,
    /// Each space's images, each with how far from its link addresses it was loaded.
    loaded: FxHashMap<SpaceId, BTreeSet<(usize, u64)>>,
}

/// Where the variable of some name lies.
#[derive(Default)]
pub struct Located {
    /// A library that a process loaded twice has it in two places.
    pub places: FxHashMap<SpaceId, Vec<Range<Address>>>,
    pub notes: BTreeSet<String>,
}

/// A variable whose name fits.
#[derive(Clone, Copy)]
struct Candidate<'a> {
    image: &'a Image,
    symbol: &'a DataSymbol,
    /// Whether the name was typed with all of its namespaces.
    is_exact: bool,
}

impl Candidate<'_> {
    /// The lowest wins. The program's own variable comes first, as in gdb. It is also the one in use where the linker
    /// has copied a library's into the program, as it does with `stdout`.
    fn rank(&self) -> (bool, bool) {
        (self.is_in_library(), !self.is_exact)
    }

    fn is_in_library(&self) -> bool {
        self.image.name.contains(".so")
    }

    /// A library's private variables have everyday names, and are hardly ever meant.
    fn is_far_fetched(&self) -> bool {
        self.is_in_library() && !(self.is_exact && self.symbol.source_file.is_empty())
    }

    fn bytes(&self, slide: u64) -> Range<Address> {
        let start = self.symbol.start.0.wrapping_add(slide);
        Address(start)..Address(start.saturating_add(self.symbol.size))
    }

    /// A name that tells it from others.
    fn qualified_name(&self) -> String {
        let DataSymbol { name, source_file, .. } = self.symbol;
        let file = if source_file.is_empty() { &self.image.name } else { source_file };
        format!("{file}:{}", demangle(name))
    }
}

impl<'a> Variables<'a> {
    pub fn load(trace: &Trace, functions: &'a Functions, spaces: &'a AddressSpaces) -> Result<Self> {
        // Any instruction of a module shows how far the module was moved.
        let mut of_module = FxHashMap::<ModuleId, (usize, u64)>::default();
        for instructions in trace.instructions().chunk_by(|a, b| a.module == b.module) {
            let (module, address) = (instructions[0].module, instructions[0].address);
            let (image, linked) = functions.link(module, address);
            of_module.insert(module, (image, address.0.wrapping_sub(linked.0)));
        }
        let stored = trace.data_symbols()?;
        let images = functions.images();
        let mut symbols: Vec<Vec<DataSymbol>> = images.iter().map(Image::variables_of_debug_file).collect();
        for (module, (image, _)) in &of_module {
            // A debug file has all that the stripped file has.
            let own = trace.module(*module).symbols.and_then(|id| stored.get(id.index()));
            if let Some(own) = own.filter(|_| symbols[*image].is_empty()) {
                symbols[*image].clone_from(own);
            }
        }
        let placed = |(space, modules): (SpaceId, BTreeSet<ModuleId>)| {
            (space, modules.iter().filter_map(|module| of_module.get(module).copied()).collect())
        };
        let loaded = spaces.modules(trace)?.into_iter().map(placed).collect();
        Ok(Self { images, spaces, symbols, loaded })
    }

    /// `counter` or `table+0x18`, if a variable surely holds the address.
    pub fn name_at(&self, space: SpaceId, address: Address) -> Option<String> {
        if self.spaces.was_unmapped(space, &(address..address.plus(1))) {
            return None;
        }
        self.loaded.get(&space)?.iter().find_map(|&(image, slide)| {
            let linked = address.0.wrapping_sub(slide);
            let symbols = &self.symbols[image];
            let before = &symbols[..symbols.partition_point(|symbol| symbol.start.0 <= linked)];
            let symbol = before.iter().rfind(|symbol| !symbol.is_label && !symbol.is_thread_local)?;
            match linked.wrapping_sub(symbol.start.0) {
                0 => Some(demangle(&symbol.name).into_owned()),
                offset => (offset < symbol.size).then(|| format!("{}+{offset:#x}", demangle(&symbol.name))),
            }
        })
    }

    /// Finds `NAME` or `FILE:NAME` in each of these spaces, where FILE is a module or a static's source file.
    pub fn locate(&self, typed: &str, spaces: &[SpaceId]) -> Result<Located> {
        let (file, name) = split_file(typed);
        let mut of_image: Vec<Vec<Candidate>> =
            (0..self.images.len()).map(|image| self.candidates(image, file, &name)).collect();
        // A shell's C library must not stand in for the program that the shell ran.
        if of_image.iter().flatten().any(|it| !it.is_in_library()) {
            of_image.iter_mut().for_each(|candidates| candidates.retain(|it| !it.is_far_fetched()));
        }
        let mut located = Located::default();
        for &space in spaces {
            let loaded = self.loaded.get(&space).into_iter().flatten();
            let present: Vec<(Candidate, u64)> = loaded
                .flat_map(|&(image, slide)| of_image[image].iter().map(move |it| (*it, slide)))
                .collect();
            let Some(best) = present.iter().map(|(it, _)| it.rank()).min() else { continue };
            let (chosen, others): (Vec<_>, Vec<_>) =
                present.into_iter().partition(|(it, _)| it.rank() == best);
            ensure_one_variable(typed, &chosen)?;
            let places: Vec<Range<Address>> = chosen.iter().map(|(it, slide)| it.bytes(*slide)).collect();
            if places.iter().any(|place| self.spaces.was_unmapped(space, place)) {
                located.notes.insert(format!(
                    "process {} unmapped the variable's address at some time, so accesses from before its library \
                     was loaded, or after it was unloaded, are to something else",
                    self.spaces.pid(space)
                ));
            }
            located.notes.extend(notes_on_choice(typed, chosen[0].0, &others));
            located.places.insert(space, places);
        }
        if located.places.is_empty() {
            if let Some(elsewhere) = of_image.iter().flatten().next() {
                bail!("no selected process has {}", printable(&elsewhere.qualified_name()));
            }
            let known: FxHashSet<Cow<str>> =
                self.symbols.iter().flatten().map(|symbol| source_name(&symbol.name)).collect();
            // A name may be typed without its namespaces, and so may be mistyped that way.
            let spellings =
                known.iter().flat_map(|name| [&**name, name.rsplit("::").next().unwrap_or_default()]);
            let whole = typed.split(['[', '+']).next().unwrap_or_default().trim();
            if whole != typed && spellings.clone().any(|name| name == whole) {
                bail!(
                    "--variable takes a whole variable, such as '{whole}'; for a part of one, use --address"
                );
            }
            let unknown = Pattern::new(typed).unknown("variable in this trace", spellings);
            bail!(
                "{unknown}. The names are those of globals and statics in the modules whose code ran; a stripped \
                 one needs --debug-dir, and anything else --address"
            );
        }
        Ok(located)
    }

    fn candidates(&self, index: usize, file: Option<&str>, name: &str) -> Vec<Candidate<'_>> {
        let image = &self.images[index];
        let file = file.map(Pattern::new);
        let is_whole_module = file.as_ref().is_none_or(|file| file.matches_module(image));
        let is_in_file = |symbol: &&DataSymbol| {
            is_whole_module || file.as_ref().is_some_and(|file| file.matches(&symbol.source_file))
        };
        let candidate = |symbol| Some(Candidate { image, symbol, is_exact: fits_symbol(name, symbol)? });
        let mut found: Vec<Candidate> =
            self.symbols[index].iter().filter(is_in_file).filter_map(candidate).collect();
        found.dedup_by_key(|it| (it.symbol.start, it.symbol.is_thread_local, it.is_exact));
        found
    }
}

fn ensure_one_variable(typed: &str, chosen: &[(Candidate, u64)]) -> Result<()> {
    let (first, _) = chosen[0];
    if chosen.iter().any(|(other, _)| !std::ptr::eq(other.symbol, first.symbol)) {
        let describe = |(it, slide): &(Candidate, u64)| {
            let place = format!("--address {}+{}", it.bytes(*slide).start, it.symbol.size);
            format!(
                "{} ({})",
                it.qualified_name(),
                if it.symbol.is_thread_local { "thread-local" } else { &place }
            )
        };
        let listed: Vec<String> = chosen.iter().take(MOST_LISTED).map(describe).collect();
        let more = if chosen.len() > MOST_LISTED { ", ..." } else { "" };
        bail!(
            "{} variables are named '{typed}'; choose one: {}{more}",
            chosen.len(),
            printable(&listed.join(", "))
        );
    }
    if first.symbol.is_thread_local {
        bail!(
            "'{typed}' is thread-local, and a trace does not say where each thread's copy lies; find that with \
             `ptreport view --function NAME --fields asm,memory`, and give it to --address"
        );
    }
    Ok(())
}

fn notes_on_choice(typed: &str, chosen: Candidate, others: &[(Candidate, u64)]) -> Vec<String> {
    let name = chosen.qualified_name();
    let mut notes = Vec::new();
    if chosen.symbol.is_label {
        let size = chosen.symbol.size;
        notes
            .push(format!("{name} has no size, so it is taken to be the {size} bytes up to the next symbol"));
    }
    let is_rival = |other: &&Candidate| !other.is_far_fetched() || std::ptr::eq(other.image, chosen.image);
    let rivals = others.iter().map(|(other, _)| other).filter(is_rival).take(MOST_LISTED);
    let rivals: Vec<String> = rivals.map(Candidate::qualified_name).collect();
    if !rivals.is_empty() {
        notes.push(format!("this is {name}; the name also fits {}", rivals.join(", ")));
    } else if chosen.is_far_fetched() && !typed.contains(':') {
        notes.push(format!("this is {name}, which is private to {}", chosen.image.name));
    }
    notes
}
