//! The kernel's code: one copy at the start, and then every change.
//!
//! The kernel reports patches and named BPF programs. It is silent about modules and about the filters of seccomp
//! and sockets, which are in no list of symbols either. So the module area is searched for code, at the start and
//! whenever there may be more.
//!
//! A search shows only that memory changed at some time since the search before. The whole area therefore begins as
//! unknown, which is a gap if it runs, and what a search finds counts from the earlier search on. Where other code
//! may have come and gone at the same address in between, the time between the two searches stays unknown.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ptrec_raw::perf::Body;
use ptrec_raw::{Address, CodeSource, ImageId, Record, SpaceId, Ticks};

use super::kallsyms::{self, Kallsyms, Module, Symbol};
use super::kcore::KernelMemory;
use super::pages::{Change, Difference, Pages, page_of, pages_of, runs};
use super::{Arrival, record_bytes, record_code};
use crate::linux::PAGE;
use crate::machine;
use crate::output::Output;

/// The kernel fills the module area from a random start of at most 4 MiB upward, in steps of at most 2 MiB.
/// Code beyond a wider hole is found only if the kernel lists it.
const WIDEST_HOLE: u64 = 6 << 20;
/// Other processes load code too, and nothing tells us.
const SEARCH_INTERVAL: Duration = Duration::from_secs(2);

/// Symbols by which the converter cuts kernel code into segments and threads, each with what fails without it.
const EXPECTED_SYMBOLS: [(&str, &str); 5] = [
    ("entry_SYSCALL_64", "syscalls are not recognised under --no-user"),
    ("asm_exc_page_fault", "faults count as interrupts"),
    ("__switch_to", "whole CPUs are cut into threads by time alone"),
    ("__perf_event_task_sched_out", "some of the recorder's own kernel code is charged to the program"),
    ("__perf_event_task_sched_in", "the end of each context switch counts as the recorder's own code"),
];

pub enum KernelNews {
    Patch(Address, Vec<u8>),
    Named(Address, u64, Vec<u8>),
    /// There may be new code in the module area.
    MaybeLoaded,
    /// Patches may have been missed.
    Missed,
}

impl KernelNews {
    pub fn of(record: &Body) -> Option<Self> {
        match *record {
            Body::TextPoke { address, new, .. } => Some(Self::Patch(address, new.to_vec())),
            Body::Ksymbol { address, length, name } => Some(Self::Named(address, length, name.to_vec())),
            _ => None,
        }
    }
}

/// The kernel's text or a module, as it was copied into the recording.
struct Copied {
    range: Range<Address>,
    image: ImageId,
    /// Its name in brackets.
    path: Vec<u8>,
}

impl Copied {
    fn part(&self, start: Address, length: u64) -> CodeSource {
        CodeSource::Image {
            image: self.image,
            offset: start.0 - self.range.start.0,
            length,
            path: self.path.clone(),
        }
    }

    fn whole(&self) -> CodeSource {
        self.part(self.range.start, self.range.end.0 - self.range.start.0)
    }
}

pub struct KernelCode {
    memory: KernelMemory,
    output: Arc<Output>,
    text_start: Address,
    module_area: Range<Address>,
    pages: Pages,
    /// The list of modules after the latest search.
    modules: Vec<Module>,
    /// The live modules that have been copied, and the addresses that they own.
    copied: BTreeMap<Module, Range<Address>>,
    /// Pages that change only by patches: those of the kernel's text and of the copied modules.
    steady: BTreeSet<Address>,
    /// Other pages that were in use at the start with no room for code. Most hold modules' data, which changes all
    /// the time, so only a search with a reason looks at them.
    full: BTreeSet<Address>,
    /// The highest address at which the kernel has listed anything.
    highest_listed: Address,
    /// When the latest search began, and the latest one that included the full pages.
    last_search: Ticks,
    last_thorough_search: Ticks,
    searched_at: Instant,
    /// When each page was last found changed. The converter orders changes by time, so none may be dated before that.
    last_change: BTreeMap<Address, Ticks>,
    has_failed: bool,
    recent_rounds: [Ticks; 2],
    /// What the user should know about this kernel.
    pub warnings: BTreeSet<String>,
}

impl KernelCode {
    /// Patches must be watched already, and all events opened once: opening the first of a kind patches the kernel.
    pub fn copy(memory: KernelMemory, output: Arc<Output>) -> io::Result<Self> {
        let (now, modules, symbols) = (machine::now(), kallsyms::modules()?, Kallsyms::read()?);
        record_symbols(&symbols, &output);
        let text = symbols.text()?;
        let text = page_of(text.start)..Address(text.end.0.next_multiple_of(PAGE));
        let module_area = memory.module_area(text.start).unwrap_or(text.end..text.end);
        let listed =
            symbols.outside_image().map(|symbol| symbol.address).filter(|it| module_area.contains(it));
        let mut code = Self {
            memory,
            output,
            highest_listed: listed.max().unwrap_or(module_area.start),
            text_start: text.start,
            module_area,
            pages: Pages::default(),
            modules: Vec::new(),
            copied: BTreeMap::new(),
            steady: pages_of(&text).collect(),
            full: BTreeSet::new(),
            last_search: now,
            last_thorough_search: now,
            searched_at: Instant::now(),
            last_change: BTreeMap::new(),
            has_failed: false,
            recent_rounds: [now; 2],
            warnings: missing_symbols(&symbols).collect(),
        };
        let length = code.module_area.end.0 - code.module_area.start.0;
        code.record(code.module_area.start, CodeSource::Unknown { length }, Arrival::First);

        let bytes = code.memory.read(text.clone())?;
        code.pages.insert(text.start, &bytes);
        let kernel = code.keep("kernel", text.start, &bytes);
        code.follow_list(&modules);
        let found = code.read_module_area(true)?;
        let copies: Vec<_> = kernel.into_iter().chain(code.copy_modules(&modules, &symbols)).collect();
        for copy in &copies {
            code.record(copy.range.start, copy.whole(), Arrival::First);
        }
        for Difference { address, bytes, .. } in found {
            if !code.steady.contains(&page_of(address)) {
                code.record(address, CodeSource::Generated(bytes), Arrival::First);
            }
        }
        code.full = code.pages.full().filter(|page| !code.steady.contains(page)).collect();
        code.modules = modules;
        Ok(code)
    }

    pub fn follow(&mut self, news: Vec<(Ticks, KernelNews)>, complete_until: Ticks) {
        if !self.has_failed
            && let Err(error) = self.try_to_follow(news)
        {
            self.has_failed = true;
            self.warnings.insert(format!(
                "changes to the kernel's code could not be read, so kernel code after that is a gap: {error}"
            ));
            let since = self.last_search.min(self.recent_rounds[0]);
            let unknown =
                CodeSource::Unknown { length: self.module_area.end.0.saturating_sub(self.text_start.0) };
            self.record(self.text_start, unknown, Arrival::at(since));
        }
        // A loss is reported in the round after the one in which it began.
        self.recent_rounds = [self.recent_rounds[1], complete_until];
    }

    fn try_to_follow(&mut self, news: Vec<(Ticks, KernelNews)>) -> io::Result<()> {
        let (mut has_reason, mut missed) = (false, false);
        for (time, news) in news {
            match news {
                KernelNews::Patch(address, bytes) => self.patch(address, &bytes, time),
                KernelNews::Named(address, length, name) => {
                    self.named(address..address.plus(length), name)?
                }
                KernelNews::MaybeLoaded => has_reason = true,
                KernelNews::Missed => missed = true,
            }
        }
        if missed {
            self.find_missed_patches()?;
        }
        if has_reason || missed || self.searched_at.elapsed() > SEARCH_INTERVAL {
            self.search(has_reason)?;
        }
        Ok(())
    }

    fn patch(&mut self, address: Address, bytes: &[u8], time: Ticks) {
        // Only the module area has free memory, into which the kernel writes whole trampolines.
        let was_code = self.pages.patch(address, bytes) || self.steady.contains(&page_of(address));
        let kind = if was_code { CodeSource::Patch } else { CodeSource::Generated };
        record_bytes(&self.output, SpaceId::KERNEL, (address, bytes), kind, Arrival::at(time));
    }

    /// The kernel has made code with a name, such as a BPF program.
    fn named(&mut self, range: Range<Address>, name: Vec<u8>) -> io::Result<()> {
        let (address, length) = (range.start, range.end.0 - range.start.0);
        self.output.record(Record::Name { space: SpaceId::KERNEL, address, length, name });
        let differences = self.read(pages_of(&range))?;
        self.record_differences(differences, 0, &[]);
        Ok(())
    }

    fn find_missed_patches(&mut self) -> io::Result<()> {
        let mut differences = Vec::new();
        for run in runs(self.steady.iter().copied()) {
            differences.extend(self.pages.update(run.start, &self.memory.read(run.clone())?, machine::now()));
        }
        let arrival = Arrival::Between(self.recent_rounds[0], machine::now());
        for Difference { address, bytes, .. } in differences {
            self.record(address, CodeSource::Patch(bytes), arrival);
        }
        Ok(())
    }

    /// Records how the module area has changed since the search before.
    fn search(&mut self, has_reason: bool) -> io::Result<()> {
        // The list is read twice. Only a module that was live before its memory was read is sure to be complete
        // there, and only the second list has every module that may have changed that memory.
        let (before, began) = (kallsyms::modules()?, machine::now());
        let is_thorough = has_reason || before != self.modules;
        self.follow_list(&before);
        let differences = self.read_module_area(is_thorough)?;
        let after = kallsyms::modules()?;

        let loaded = before.iter().chain(&after).filter(|module| module.has_loaded_since(&self.modules));
        let loaded: BTreeSet<_> = loaded.map(|module| &module.name).collect();
        let mut copies = Vec::new();
        if before.iter().any(|module| module.is_live() && !self.copied.contains_key(module)) {
            let symbols = Kallsyms::read()?;
            copies = self.copy_modules(&before, &symbols);
            copies.iter().for_each(|copy| self.record_names(copy, &symbols));
        }
        self.record_differences(differences, loaded.len(), &copies);
        // An earlier search may have found a module's code while it was loading, and not known whose it was.
        copies.iter().for_each(|copy| self.record(copy.range.start, copy.whole(), Arrival::at(began)));
        // A module that the second list alone shows as live was still loading for all that this search knows.
        self.modules = before;
        (self.last_search, self.searched_at) = (began, Instant::now());
        if is_thorough {
            self.last_thorough_search = began;
        }
        Ok(())
    }

    /// `loads` is the number of modules that were being loaded at some time since the search before.
    fn record_differences(&mut self, differences: Vec<Difference>, loads: usize, copies: &[Copied]) {
        let mut changed_pages = Vec::new();
        for Difference { address, bytes, change, read_at } in differences {
            let page = page_of(address);
            let searched =
                if self.full.contains(&page) { self.last_thorough_search } else { self.last_search };
            let since = self.last_change.get(&page).map_or(searched, |&changed| changed.max(searched));
            changed_pages.push((page, read_at));
            // Each module's init code runs and is then freed, so the next module may take its place.
            let arrival = match change {
                Change::Filled if loads <= 1 => Arrival::at(since),
                Change::Filled | Change::Replaced => Arrival::Between(since, read_at),
                Change::Freed => Arrival::at(if loads == 0 { read_at } else { since }),
            };
            let length = bytes.len() as u64;
            let source = match copies.iter().find(|copy| copy.range.contains(&address)) {
                _ if change == Change::Freed => CodeSource::Unknown { length },
                Some(module) => module.part(address, length),
                None => CodeSource::Generated(bytes),
            };
            self.record(address, source, arrival);
        }
        self.last_change.extend(changed_pages);
    }

    /// Has searches reach every listed module, and look again at the pages of those that have gone.
    fn follow_list(&mut self, modules: &[Module]) {
        for module in modules {
            if self.module_area.contains(&module.start) {
                self.highest_listed = self.highest_listed.max(module.start);
            } else {
                let warning =
                    "modules are not where /proc/kcore has the module area, so their code is missing";
                self.warnings.insert(warning.to_owned());
            }
        }
        self.copied.retain(|module, owned| {
            let is_loaded = modules.contains(module);
            if !is_loaded {
                pages_of(owned).for_each(|page| _ = self.steady.remove(&page));
            }
            is_loaded
        });
    }

    /// Reads the pages that may have changed, until well past the last one in use.
    fn read_module_area(&mut self, is_thorough: bool) -> io::Result<Vec<Difference>> {
        let (mut differences, mut next) = (Vec::new(), self.module_area.start);
        loop {
            let highest = self.pages.highest().unwrap_or_default().max(self.highest_listed);
            let end = page_of(highest).plus(WIDEST_HOLE).min(self.module_area.end);
            if next >= end {
                return Ok(differences);
            }
            let may_change =
                |page: &Address| !self.steady.contains(page) && (is_thorough || !self.full.contains(page));
            let pages: Vec<_> = pages_of(&(next..end)).filter(may_change).collect();
            differences.extend(self.read(pages.into_iter())?);
            next = end;
        }
    }

    fn read(&mut self, pages: impl Iterator<Item = Address>) -> io::Result<Vec<Difference>> {
        let mut differences = Vec::new();
        for run in runs(pages) {
            let bytes = self.memory.read_sparse(run.clone(), self.text_start)?;
            differences.extend(self.pages.update(run.start, &bytes, machine::now()));
        }
        Ok(differences)
    }

    /// Copies the live modules that are new, from the pages as they were just read.
    ///
    /// No list gives the size of a module's code, and the page after it may be free or another's. A module surely
    /// owns the pages in use from its start up to the last of them that holds one of its symbols.
    fn copy_modules(&mut self, modules: &[Module], symbols: &Kallsyms) -> Vec<Copied> {
        let mut addresses = BTreeMap::<_, Vec<_>>::new();
        for symbol in symbols.outside_image() {
            addresses.entry(symbol.module).or_default().push(symbol.address);
        }
        let mut copies = Vec::new();
        for (index, module) in modules.iter().enumerate() {
            if !module.is_live() || self.copied.contains_key(module) {
                continue;
            }
            let start = page_of(module.start);
            let next_module = modules.get(index + 1).map_or(self.module_area.end, |next| next.start);
            let mut bytes = self.pages.in_use_from(start, next_module.min(start.plus(module.size)));
            let in_use = start..start.plus(bytes.len() as u64);
            let own = addresses.get(&Some(module.name.as_str())).into_iter().flatten();
            let end =
                own.filter(|it| in_use.contains(it)).max().map_or(start, |last| page_of(*last).plus(PAGE));
            bytes.truncate((end.0 - start.0) as usize);
            self.steady.extend(pages_of(&(start..end)));
            self.copied.insert(module.clone(), start..end);
            copies.extend(self.keep(&module.name, start, &bytes));
        }
        copies
    }

    /// `None` if there is nothing to copy, or the recording has failed.
    fn keep(&self, name: &str, start: Address, bytes: &[u8]) -> Option<Copied> {
        let image = if bytes.is_empty() { None } else { self.output.copy(bytes) }?;
        let range = start..start.plus(bytes.len() as u64);
        Some(Copied { range, image: image.id, path: format!("[{name}]").into_bytes() })
    }

    /// Names the functions of a module that the recording's list of symbols lacks. As in that list, each name is
    /// followed by the module's, because another module may come to have the same addresses.
    fn record_names(&self, module: &Copied, symbols: &Kallsyms) {
        let is_its_code = |symbol: &Symbol| symbol.is_code && module.range.contains(&symbol.address);
        let names: BTreeMap<_, _> =
            symbols.outside_image().filter(is_its_code).map(|symbol| (symbol.address, symbol.name)).collect();
        let ends = names.keys().skip(1).chain([&module.range.end]);
        for ((&address, &name), end) in names.iter().zip(ends) {
            let (length, name) = (end.0 - address.0, [name.as_bytes(), b"\t", &module.path].concat());
            self.output.record(Record::Name { space: SpaceId::KERNEL, address, length, name });
        }
    }

    fn record(&self, address: Address, source: CodeSource, arrival: Arrival) {
        record_code(&self.output, SpaceId::KERNEL, address, source, arrival);
    }
}

fn record_symbols(symbols: &Kallsyms, output: &Output) {
    let build_id = kallsyms::build_id().map(|id| format!("build-id {}\n", hex::encode(id)));
    if let Some(image) = output.copy((build_id.unwrap_or_default() + &symbols.code_lines()).as_bytes()) {
        output.record(Record::KernelSymbols { image: image.id });
    }
}

fn missing_symbols(symbols: &Kallsyms) -> impl Iterator<Item = String> {
    let missing = EXPECTED_SYMBOLS.into_iter().filter(|(name, _)| symbols.find(name).is_none());
    missing.map(|(name, effect)| format!("this kernel has no symbol {name}, so {effect}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_that_lacks_an_expected_symbol_is_warned_of() {
        let lines = EXPECTED_SYMBOLS.map(|(name, _)| format!("ffffffff81000000 T {name}\n")).concat();
        assert_eq!(missing_symbols(&Kallsyms::from(lines.clone())).count(), 0);
        let renamed = Kallsyms::from(lines.replace("__switch_to", "__switch_to_next"));
        assert_eq!(
            missing_symbols(&renamed).collect::<Vec<_>>(),
            ["this kernel has no symbol __switch_to, so whole CPUs are cut into threads by time alone"]
        );
    }
}
