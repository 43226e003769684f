//! What to record for each change to the kernel's code.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ptrec_raw::perf::PerfRecord;
use ptrec_raw::{Address, CodeSource, ImageId, Record, SpaceId, Ticks};
use ptrec_x86::PAGE_SIZE;

use super::kallsyms::{self, Kallsyms, KallsymsLine, LoadedModule};
use super::kcore::Kcore;
use super::pages::{ChangeKind, Difference, PageCopies};
use crate::linux::tsc;
use crate::output::Output;
use crate::perf::code::log::{BytesKind, CodeLog, ValidFrom};
use crate::perf::code::paging::{length_of, page_of, pages_of, runs};

/// The kernel fills the module area from a random start of at most 4 MiB upward, in steps of at most 2 MiB.
/// Code beyond a wider hole is found only if the kernel lists it.
const WIDEST_HOLE: u64 = 6 << 20;
/// Other processes load code too, and nothing tells us. Searching more often would leave less time in doubt, and
/// read the module area more often.
const SEARCH_INTERVAL: Duration = Duration::from_secs(2);

/// Symbols by which the converter cuts kernel code into segments and threads, each with what fails without it.
const EXPECTED_SYMBOLS: [(&str, &str); 5] = [
    ("entry_SYSCALL_64", "syscalls are not recognised under --no-user"),
    ("asm_exc_page_fault", "faults count as interrupts"),
    ("__switch_to", "whole CPUs are cut into threads by time alone"),
    ("__perf_event_task_sched_out", "some of the recorder's own kernel code is charged to the program"),
    ("__perf_event_task_sched_in", "the end of each context switch counts as the recorder's own code"),
];

/// Something that bears on the kernel's code.
pub enum KernelCodeEvent {
    /// `PERF_RECORD_TEXT_POKE`.
    TextPoke { address: Address, bytes: Vec<u8> },
    /// `PERF_RECORD_KSYMBOL`.
    Ksymbol { range: Range<Address>, name: Vec<u8> },
    /// There may be new code in the module area, as after a syscall that loads a module.
    MaybeLoaded,
    /// Records of the first two kinds may have been lost.
    RecordsLost,
}

impl KernelCodeEvent {
    pub fn of_record(record: &PerfRecord) -> Option<Self> {
        match *record {
            PerfRecord::TextPoke { address, new, .. } => {
                Some(Self::TextPoke { address, bytes: new.to_vec() })
            }
            PerfRecord::Ksymbol { address, length, name } => {
                Some(Self::Ksymbol { range: address..address.plus(length), name: name.to_vec() })
            }
            _ => None,
        }
    }
}

/// What following the kernel's code has come to.
#[derive(Default)]
pub struct KernelCodeReport {
    /// What the user should know about this kernel.
    pub warnings: BTreeSet<String>,
    text_pokes: u64,
    searches: u64,
}

impl KernelCodeReport {
    /// The counts, under their names in `--stats`.
    pub fn counts(&self) -> [(&'static str, u64); 2] {
        [("kernel-text-pokes", self.text_pokes), ("module-area-searches", self.searches)]
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SearchDepth {
    /// It leaves out the pages that had no room for code at the start.
    Routine,
    Thorough,
}

/// The kernel's text or a module, as it was copied into the recording.
struct KernelImage {
    range: Range<Address>,
    image: ImageId,
    /// Its name in brackets.
    path: Vec<u8>,
}

impl KernelImage {
    fn part(&self, start: Address, length: u64) -> CodeSource {
        CodeSource::Image {
            image: self.image,
            offset: start.0 - self.range.start.0,
            length,
            path: self.path.clone(),
        }
    }

    fn whole(&self) -> CodeSource {
        self.part(self.range.start, length_of(&self.range))
    }
}

/// Records the kernel's code, and follows its changes.
pub struct KernelCode {
    kcore: Kcore,
    log: CodeLog,
    text_start: Address,
    module_area: Range<Address>,
    pages: PageCopies,
    /// The list of modules after the latest search.
    modules: Vec<LoadedModule>,
    /// The live modules that have been copied, and the addresses that they own.
    copied: BTreeMap<LoadedModule, Range<Address>>,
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
    /// When the latest search ended, for [`SEARCH_INTERVAL`].
    searched_at: Instant,
    /// When each page was last found changed. The converter orders changes by time, so none may be dated before that.
    last_change: BTreeMap<Address, Ticks>,
    has_failed: bool,
    /// Up to when the last two rounds were complete. A loss of records is reported in the round after the one in which
    /// it began, so only the earlier of the two is sure to precede it.
    last_round: Ticks,
    round_before_last: Ticks,
    report: KernelCodeReport,
}

impl KernelCode {
    /// Makes the first copy.
    ///
    /// `PERF_RECORD_TEXT_POKE` must be watched already, so that no patch falls between the copy and the records. Every
    /// kind of event should have been opened once too, because opening the first of a kind patches the kernel.
    pub fn copy(kcore: Kcore, output: Arc<Output>) -> io::Result<Self> {
        let now = tsc::now();
        let modules = kallsyms::modules()?;
        let symbols = Kallsyms::read()?;
        record_symbols(&symbols, &output);
        let text = symbols.text()?;
        let text = page_of(text.start)..Address(text.end.0.next_multiple_of(PAGE_SIZE));
        let module_area = kcore.module_area(text.start).unwrap_or(text.end..text.end);
        let listed = symbols.outside_image().map(|symbol| symbol.address);
        let highest_listed = listed.filter(|address| module_area.contains(address)).max();
        let mut code = Self {
            kcore,
            log: CodeLog { output, space: SpaceId::KERNEL },
            highest_listed: highest_listed.unwrap_or(module_area.start),
            text_start: text.start,
            module_area,
            pages: PageCopies::default(),
            modules: Vec::new(),
            copied: BTreeMap::new(),
            steady: pages_of(&text).collect(),
            full: BTreeSet::new(),
            last_search: now,
            last_thorough_search: now,
            searched_at: Instant::now(),
            last_change: BTreeMap::new(),
            has_failed: false,
            last_round: now,
            round_before_last: now,
            report: KernelCodeReport { warnings: missing_symbols(&symbols).collect(), ..Default::default() },
        };
        code.record_first_copy(text, modules, &symbols)?;
        Ok(code)
    }

    /// Later records lie on top of earlier ones: first the unknown module area, then the images, then any other code.
    fn record_first_copy(
        &mut self,
        text: Range<Address>,
        modules: Vec<LoadedModule>,
        symbols: &Kallsyms,
    ) -> io::Result<()> {
        let unknown = CodeSource::Unknown { length: length_of(&self.module_area) };
        self.log.code(self.module_area.start, unknown, ValidFrom::Start);

        let bytes = self.kcore.read(text.clone())?;
        self.pages.insert(text.start, &bytes);
        let kernel = self.keep("kernel", text.start, &bytes);
        self.follow_list(&modules);
        let found = self.read_module_area(SearchDepth::Thorough)?;
        let module_images = self.copy_modules(&modules, symbols);
        for image in kernel.iter().chain(&module_images) {
            self.log.code(image.range.start, image.whole(), ValidFrom::Start);
        }
        for Difference { address, bytes, .. } in found {
            if !self.steady.contains(&page_of(address)) {
                self.log.code(address, CodeSource::Generated(bytes), ValidFrom::Start);
            }
        }
        self.full = self.pages.full().filter(|page| !self.steady.contains(page)).collect();
        self.modules = modules;
        Ok(())
    }

    /// Takes in one round's events, which are in order of time, and searches the module area if that is due.
    pub fn follow(&mut self, events: Vec<(Ticks, KernelCodeEvent)>, complete_until: Ticks) {
        if !self.has_failed
            && let Err(error) = self.try_to_follow(events)
        {
            self.give_up(&error);
        }
        self.round_before_last = self.last_round;
        self.last_round = complete_until;
    }

    pub fn finish(self) -> KernelCodeReport {
        self.report
    }

    /// Makes all kernel code unknown, from the last time at which we were sure of it.
    fn give_up(&mut self, error: &io::Error) {
        self.has_failed = true;
        self.report.warnings.insert(format!(
            "changes to the kernel's code could not be read, so kernel code after that is a gap: {error}"
        ));
        let since = self.last_search.min(self.round_before_last);
        let unknown =
            CodeSource::Unknown { length: self.module_area.end.0.saturating_sub(self.text_start.0) };
        self.log.code(self.text_start, unknown, ValidFrom::at(since));
    }

    fn try_to_follow(&mut self, events: Vec<(Ticks, KernelCodeEvent)>) -> io::Result<()> {
        let mut search = SearchDepth::Routine;
        let mut lost_records = false;
        for (time, event) in events {
            match event {
                KernelCodeEvent::TextPoke { address, bytes } => self.text_poke(address, &bytes, time),
                KernelCodeEvent::Ksymbol { range, name } => self.ksymbol(range, name)?,
                KernelCodeEvent::MaybeLoaded => search = SearchDepth::Thorough,
                KernelCodeEvent::RecordsLost => lost_records = true,
            }
        }
        if lost_records {
            self.find_missed_patches()?;
        }
        if search == SearchDepth::Thorough || lost_records || self.searched_at.elapsed() > SEARCH_INTERVAL {
            self.search(search)?;
        }
        Ok(())
    }

    fn text_poke(&mut self, address: Address, bytes: &[u8], time: Ticks) {
        self.report.text_pokes += 1;
        // Only the module area has free memory, into which the kernel writes whole trampolines.
        let was_code = self.pages.patch(address, bytes) || self.steady.contains(&page_of(address));
        let kind = if was_code { BytesKind::Patch } else { BytesKind::Generated };
        self.log.bytes(address, bytes, kind, ValidFrom::at(time));
    }

    /// The kernel has made code with a name, such as a BPF program.
    fn ksymbol(&mut self, range: Range<Address>, name: Vec<u8>) -> io::Result<()> {
        self.log.name(range.start, length_of(&range), name);
        let differences = self.read(pages_of(&range))?;
        self.record_differences(differences, 0, &[]);
        Ok(())
    }

    /// Reads the text and the copied modules again, after records of patches were lost.
    fn find_missed_patches(&mut self) -> io::Result<()> {
        let mut differences = Vec::new();
        for run in runs(self.steady.iter().copied()) {
            differences.extend(self.pages.update(run.start, &self.kcore.read(run.clone())?, tsc::now()));
        }
        let valid_from = ValidFrom::between(self.round_before_last, tsc::now());
        for Difference { address, bytes, .. } in differences {
            self.log.code(address, CodeSource::Patch(bytes), valid_from);
        }
        Ok(())
    }

    /// Records how the module area has changed since the search before.
    fn search(&mut self, wanted: SearchDepth) -> io::Result<()> {
        self.report.searches += 1;
        // The list is read twice. Only a module that was live before its memory was read is sure to be complete
        // there, and only the second list has every module that may have changed that memory.
        let before = kallsyms::modules()?;
        let began = tsc::now();
        let search = if before == self.modules { wanted } else { SearchDepth::Thorough };
        self.follow_list(&before);
        let differences = self.read_module_area(search)?;
        let after = kallsyms::modules()?;

        let loaded = before.iter().chain(&after).filter(|module| module.has_loaded_since(&self.modules));
        let loaded: BTreeSet<_> = loaded.map(|module| &module.name).collect();
        let mut images = Vec::new();
        if before.iter().any(|module| module.is_live() && !self.copied.contains_key(module)) {
            let symbols = Kallsyms::read()?;
            images = self.copy_modules(&before, &symbols);
            for image in &images {
                self.record_names(image, &symbols);
            }
        }
        self.record_differences(differences, loaded.len(), &images);
        // An earlier search may have found a module's code while it was loading, and not known whose it was.
        for image in &images {
            self.log.code(image.range.start, image.whole(), ValidFrom::at(began));
        }
        // A module that the second list alone shows as live was still loading for all that this search knows.
        self.modules = before;
        self.last_search = began;
        self.searched_at = Instant::now();
        if search == SearchDepth::Thorough {
            self.last_thorough_search = began;
        }
        Ok(())
    }

    /// `loads` is the number of modules that were being loaded at some time since the search before.
    fn record_differences(&mut self, differences: Vec<Difference>, loads: usize, images: &[KernelImage]) {
        let mut changed_pages = Vec::new();
        for Difference { address, bytes, change, read_at } in differences {
            let page = page_of(address);
            let searched =
                if self.full.contains(&page) { self.last_thorough_search } else { self.last_search };
            let since = self.last_change.get(&page).map_or(searched, |&changed| changed.max(searched));
            changed_pages.push((page, read_at));
            // A module's init code runs and is then freed, so the next module may come to have its addresses.
            let valid_from = match change {
                // Free memory did not run, so with no second module the new code can be dated as early as possible.
                ChangeKind::Filled if loads <= 1 => ValidFrom::at(since),
                ChangeKind::Filled | ChangeKind::Replaced => ValidFrom::between(since, read_at),
                // Freed code holds for as long as possible, unless a module's init code may have followed it.
                ChangeKind::Freed if loads == 0 => ValidFrom::at(read_at),
                ChangeKind::Freed => ValidFrom::at(since),
            };
            let length = bytes.len() as u64;
            let source = match images.iter().find(|image| image.range.contains(&address)) {
                _ if change == ChangeKind::Freed => CodeSource::Unknown { length },
                Some(module) => module.part(address, length),
                None => CodeSource::Generated(bytes),
            };
            self.log.code(address, source, valid_from);
        }
        // One page can have several differences, which must all be dated by the change before this search.
        self.last_change.extend(changed_pages);
    }

    /// Has searches reach every listed module, and look again at the pages of those that have gone.
    fn follow_list(&mut self, modules: &[LoadedModule]) {
        for module in modules {
            if self.module_area.contains(&module.start) {
                self.highest_listed = self.highest_listed.max(module.start);
            } else {
                let warning =
                    "modules are not where /proc/kcore has the module area, so their code is missing";
                self.report.warnings.insert(warning.to_owned());
            }
        }
        self.copied.retain(|module, owned| {
            let is_loaded = modules.contains(module);
            if !is_loaded {
                for page in pages_of(owned) {
                    self.steady.remove(&page);
                }
            }
            is_loaded
        });
    }

    /// Reads the pages that may have changed, until well past the last one in use.
    fn read_module_area(&mut self, search: SearchDepth) -> io::Result<Vec<Difference>> {
        let mut differences = Vec::new();
        let mut next = self.module_area.start;
        // Each pass may find pages in use that move the end further up.
        loop {
            let highest = self.pages.highest().unwrap_or_default().max(self.highest_listed);
            let end = page_of(highest).plus(WIDEST_HOLE).min(self.module_area.end);
            if next >= end {
                return Ok(differences);
            }
            let may_change = |page: &Address| {
                !self.steady.contains(page) && (search == SearchDepth::Thorough || !self.full.contains(page))
            };
            let pages: Vec<_> = pages_of(&(next..end)).filter(may_change).collect();
            differences.extend(self.read(pages.into_iter())?);
            next = end;
        }
    }

    fn read(&mut self, pages: impl Iterator<Item = Address>) -> io::Result<Vec<Difference>> {
        let mut differences = Vec::new();
        for run in runs(pages) {
            let bytes = self.kcore.read_sparse(run.clone(), self.text_start)?;
            differences.extend(self.pages.update(run.start, &bytes, tsc::now()));
        }
        Ok(differences)
    }

    /// Copies the live modules that are new, from the pages as they were just read.
    ///
    /// No list gives the size of a module's code, and the page after it may be free or another's. A module surely
    /// owns the pages in use from its start up to the last of them that holds one of its symbols.
    fn copy_modules(&mut self, modules: &[LoadedModule], symbols: &Kallsyms) -> Vec<KernelImage> {
        let mut addresses = BTreeMap::<_, Vec<_>>::new();
        for symbol in symbols.outside_image() {
            addresses.entry(symbol.module).or_default().push(symbol.address);
        }
        let mut images = Vec::new();
        for (index, module) in modules.iter().enumerate() {
            if !module.is_live() || self.copied.contains_key(module) {
                continue;
            }
            let start = page_of(module.start);
            let next_module = modules.get(index + 1).map_or(self.module_area.end, |next| next.start);
            let mut bytes = self.pages.in_use_from(start, next_module.min(start.plus(module.size)));
            let in_use = start..start.plus(bytes.len() as u64);
            let own = addresses.get(&Some(module.name.as_str())).into_iter().flatten();
            let end = own
                .filter(|address| in_use.contains(address))
                .max()
                .map_or(start, |last| page_of(*last).plus(PAGE_SIZE));
            bytes.truncate((end.0 - start.0) as usize);
            self.steady.extend(pages_of(&(start..end)));
            self.copied.insert(module.clone(), start..end);
            images.extend(self.keep(&module.name, start, &bytes));
        }
        images
    }

    /// Copies code into the recording as an image. `None` if there is nothing to copy, or the recording has failed.
    fn keep(&self, name: &str, start: Address, bytes: &[u8]) -> Option<KernelImage> {
        if bytes.is_empty() {
            return None;
        }
        let image = self.log.output.copy(bytes)?;
        let range = start..start.plus(bytes.len() as u64);
        Some(KernelImage { range, image: image.id, path: format!("[{name}]").into_bytes() })
    }

    /// Names the functions of a module that the recording's list of symbols lacks. As in that list, each name is
    /// followed by the module's, because another module may come to have the same addresses.
    fn record_names(&self, module: &KernelImage, symbols: &Kallsyms) {
        let is_its_code = |symbol: &KallsymsLine| symbol.is_code && module.range.contains(&symbol.address);
        let names: BTreeMap<_, _> =
            symbols.outside_image().filter(is_its_code).map(|symbol| (symbol.address, symbol.name)).collect();
        let ends = names.keys().skip(1).chain([&module.range.end]);
        for ((&address, &name), end) in names.iter().zip(ends) {
            self.log.name(address, end.0 - address.0, [name.as_bytes(), b"\t", &module.path].concat());
        }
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
