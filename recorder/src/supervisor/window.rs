//! Which part of a run is recorded: `--start-at`, `--stop-at` and the program's own marks.
//!
//! There is one window for all threads of all processes. The first thread to reach its start opens it, and the first
//! to reach its end closes it. For those two threads the boundary is exact. The others follow at their next stop.
//!
//! ```text
//! Waiting ──start──▶ Open ──stop, a limit, or the user──▶ Closed
//!    ▲                 │
//!    └───PTREC_STOP────┘
//! ```
//!
//! Marks may enclose several parts of a run, so they lead back to waiting. Any other end is for good, since only then
//! can the program be detached and left entirely to itself.
//!
//! Only the addresses that matter in the present phase have breakpoints, so a start function that is called again costs
//! nothing. While any do, the dynamic loader's hook has one too, because a function may be in a library that is not
//! loaded yet.

use std::time::Instant;

use anyhow::Result;
use ptrec_raw::Address;

use super::breakpoints::Breakpoints;
use super::phase::Phase;
use super::sites::{LocationSpec, Purpose, SiteFinder, Wanted};
use super::trigger::{Trigger, TriggerSettings};
use crate::linux::{SpaceFiles, Thread};
use crate::messages::say;

pub struct WindowSettings {
    pub start: Option<LocationSpec>,
    pub stop: Option<LocationSpec>,
    /// If no location is given, a program's marks make the window, unless this is set.
    pub ignores_marks: bool,
}

pub struct Window {
    phase: Phase,
    finder: SiteFinder,
    looks_for_marks: bool,
    first_opened: Option<Instant>,
    trigger: Option<Trigger>,
}

impl Window {
    pub fn new(settings: WindowSettings, trigger: Option<TriggerSettings>) -> Self {
        let WindowSettings { start, mut stop, ignores_marks } = settings;
        if start == Some(LocationSpec::Mark) {
            stop.get_or_insert(LocationSpec::Mark);
        }
        let function = trigger.as_ref().map(|trigger| trigger.function.clone());
        let given = [(start, Purpose::Start), (stop, Purpose::Stop), (function, Purpose::TriggerEntry)];
        let wanted: Vec<_> = given
            .into_iter()
            .filter_map(|(location, purpose)| Some(Wanted { location: location?, purpose }))
            .collect();
        Self {
            phase: Phase::Waiting,
            looks_for_marks: wanted.is_empty() && !ignores_marks,
            finder: SiteFinder::new(wanted),
            first_opened: None,
            trigger: trigger.as_ref().map(Trigger::new),
        }
    }

    /// Decides, from the first program, whether recording begins at once.
    pub fn prepare(&mut self, thread: Thread, files: &SpaceFiles) -> Result<()> {
        if self.looks_for_marks {
            let marks = [Purpose::Start, Purpose::Stop]
                .map(|purpose| Wanted { location: LocationSpec::Mark, purpose });
            let mut finder = SiteFinder::new(marks.into());
            if finder.find(thread, &files.maps)?.iter().any(|site| site.purpose == Purpose::Start) {
                say(
                    "the program has PTREC_START marks, so only its marked parts are recorded (see --ignore-marks)",
                );
                self.finder = finder;
            }
        }
        if self.finder.location_for(Purpose::Start).is_none() {
            self.enter(Phase::Open);
        }
        Ok(())
    }

    /// Whether the program's own marks say what is recorded.
    pub fn obeys_marks(&self) -> bool {
        self.finder.location_for(Purpose::Start) == Some(&LocationSpec::Mark)
    }

    pub fn phase(&self) -> &Phase {
        &self.phase
    }

    pub fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    pub fn first_opened(&self) -> Option<Instant> {
        self.first_opened
    }

    pub fn enter(&mut self, phase: Phase) {
        if phase == Phase::Open {
            self.first_opened.get_or_insert_with(Instant::now);
        }
        self.phase = phase;
    }

    /// The trigger, while it may still ask for snapshots.
    pub fn armed_trigger(&mut self) -> Option<&mut Trigger> {
        let is_open = self.is_open();
        self.trigger.as_mut().filter(|trigger| is_open && !trigger.is_spent())
    }

    /// The phase that begins because a thread stands where it does.
    pub fn on_arrival(
        &mut self,
        thread: Thread,
        files: &SpaceFiles,
        breakpoints: &mut Breakpoints,
    ) -> Result<Option<Phase>> {
        if self.awaited().is_none() && self.armed_trigger().is_none() {
            return Ok(None);
        }
        let address = thread.tracee.registers()?.ip();
        self.find_sites(thread, files, breakpoints)?;
        if breakpoints.has_site(address, Purpose::LoaderHook) {
            breakpoints.forget_sites();
            self.find_sites(thread, files, breakpoints)?;
        }
        let reached = self.awaited().filter(|awaited| breakpoints.has_site(address, *awaited));
        Ok(reached.map(|purpose| match purpose {
            Purpose::Start => Phase::Open,
            _ if self.obeys_marks() => Phase::Waiting,
            _ => Phase::Closed(None),
        }))
    }

    /// The addresses that need breakpoints in the thread's address space, unless those that it has are right.
    pub fn addresses_if_changed(
        &mut self,
        thread: Thread,
        files: &SpaceFiles,
        breakpoints: &mut Breakpoints,
    ) -> Result<Option<Vec<Address>>> {
        let is_armed = self.armed_trigger().is_some();
        let mut purposes = Vec::from_iter(self.awaited());
        if is_armed {
            purposes.extend([Purpose::TriggerEntry, Purpose::TriggerReturn]);
        }
        if !is_armed && breakpoints.has_return_addresses() {
            // The trigger has had its last snapshot, and its breakpoints would only slow the program down.
            breakpoints.forget_return_addresses();
            breakpoints.lift(thread)?;
        } else if purposes.is_empty() || breakpoints.is_set_for(&self.phase) {
            return Ok(None);
        }
        breakpoints.note_set_for(self.phase.clone());
        if !purposes.is_empty() {
            purposes.push(Purpose::LoaderHook);
        }
        self.find_sites(thread, files, breakpoints)?;
        Ok(Some(breakpoints.addresses_for(&purposes)))
    }

    /// Tells the user of locations that were never found, or of a start never reached. Returns whether any was not found.
    pub fn report_misses(&self) -> bool {
        let misses: Vec<_> =
            self.finder.never_found().filter_map(|wanted| self.describe_miss(wanted)).collect();
        for miss in &misses {
            say(format_args!("error: {miss}"));
        }
        if misses.is_empty() && self.first_opened.is_none() {
            say("warning: no thread reached the window's start, so nothing was recorded");
        }
        !misses.is_empty()
    }

    /// `None` if it does not matter that the location was never found.
    fn describe_miss(&self, Wanted { location, purpose }: &Wanted) -> Option<String> {
        let flag = match purpose {
            Purpose::Start => "--start-at",
            Purpose::TriggerEntry => "--trigger",
            // A program need have no PTREC_STOP, and a window that never opened had no use for an end.
            _ if *location == LocationSpec::Mark || self.first_opened.is_none() => return None,
            _ => "--stop-at",
        };
        Some(match location {
            LocationSpec::Mark => "the program has no PTREC_START mark".to_owned(),
            LocationSpec::Address(address) => format!("{flag}: the program has no code at {address}"),
            LocationSpec::Function(name) => format!(
                "{flag}: no function {name:?} is in the program or its libraries; the nearest are {}",
                self.finder.nearest_names(name).join(", ")
            ),
        })
    }

    /// The kind of site that would end the present phase.
    fn awaited(&self) -> Option<Purpose> {
        match self.phase {
            Phase::Waiting => Some(Purpose::Start),
            Phase::Open if self.finder.location_for(Purpose::Stop).is_some() => Some(Purpose::Stop),
            Phase::Open | Phase::Closed(_) => None,
        }
    }

    /// Searches the address space's files, unless its sites are known.
    fn find_sites(
        &mut self,
        thread: Thread,
        files: &SpaceFiles,
        breakpoints: &mut Breakpoints,
    ) -> Result<()> {
        if !breakpoints.knows_sites() {
            breakpoints.set_sites(self.finder.find(thread, &files.maps)?);
        }
        Ok(())
    }
}
