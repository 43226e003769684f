//! Which part of a run is recorded: `--start-at`, `--stop-at`, `--duration` and the program's own marks.

use std::time::{Duration, Instant};

use anyhow::Result;
use ptrec_raw::{Address, GapCause};

use super::breakpoints::Breakpoints;
use super::landmarks::{Finder, Landmark, Place};
use crate::engines::Thread;
use crate::linux::SpaceFiles;
use crate::options::Options;
use crate::say;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Threads are followed, and run natively.
    Waiting,
    Open,
    /// Threads are let go, leaving a gap if there is a cause.
    Closed(Option<GapCause>),
}

pub struct Window {
    phase: Phase,
    finder: Finder,
    looks_for_marks: bool,
    duration: Option<Duration>,
    first_opened: Option<Instant>,
    found: Vec<Landmark>,
    /// How many more snapshots `--trigger` may take.
    triggers_left: u64,
}

impl Window {
    pub fn new(options: &Options) -> Self {
        let given = [(&options.start_at, Landmark::Start), (&options.stop_at, Landmark::Stop)];
        let mut places: Vec<_> =
            given.iter().filter_map(|(text, kind)| Some((Place::parse(text.as_ref()?), *kind))).collect();
        if places == [(Place::Mark, Landmark::Start)] {
            places.push((Place::Mark, Landmark::Stop));
        }
        places.extend(options.trigger.iter().map(|text| (Place::parse(text), Landmark::Trigger)));
        Self {
            phase: Phase::Waiting,
            triggers_left: if options.trigger.is_some() { options.max_snapshots } else { 0 },
            looks_for_marks: places.is_empty() && !options.ignore_marks,
            finder: Finder::new(places),
            duration: options.duration,
            first_opened: None,
            found: Vec::new(),
        }
    }

    /// Decides, from the first program, whether recording begins at once.
    pub fn prepare(&mut self, thread: Thread, files: &SpaceFiles) -> Result<()> {
        if self.looks_for_marks {
            let mut finder = Finder::new(vec![(Place::Mark, Landmark::Start), (Place::Mark, Landmark::Stop)]);
            if finder.find(thread, &files.maps)?.iter().any(|(_, landmark)| *landmark == Landmark::Start) {
                say(
                    "the program has PTREC_START marks, so only its marked parts are recorded (see --ignore-marks)",
                );
                self.finder = finder;
            }
        }
        if self.place(Landmark::Start).is_none() {
            self.enter(Phase::Open);
        }
        Ok(())
    }

    /// Whether the program's own marks say what is recorded.
    pub fn obeys_marks(&self) -> bool {
        self.place(Landmark::Start) == Some(&Place::Mark)
    }

    pub fn phase(&self) -> &Phase {
        &self.phase
    }

    pub fn is_open(&self) -> bool {
        self.phase == Phase::Open
    }

    pub fn enter(&mut self, phase: Phase) {
        if phase == Phase::Open {
            self.first_opened.get_or_insert_with(Instant::now);
        }
        self.phase = phase;
    }

    pub fn has_trigger(&self) -> bool {
        self.triggers_left > 0 && self.is_open()
    }

    pub fn count_snapshot(&mut self) {
        self.triggers_left -= 1;
    }

    pub fn time_left(&self) -> Option<Duration> {
        let running = self.first_opened.filter(|_| !matches!(self.phase, Phase::Closed(_)))?;
        Some(self.duration?.saturating_sub(running.elapsed()))
    }

    /// The phase that begins because a thread stands where it does.
    pub fn on_arrival(
        &mut self,
        thread: Thread,
        files: &SpaceFiles,
        breakpoints: &mut Breakpoints,
    ) -> Result<Option<Phase>> {
        if self.awaited().is_none() && !self.has_trigger() {
            return Ok(None);
        }
        let address = thread.tracee.registers()?.ip();
        if self.landmarks(thread, files, breakpoints)?.contains(&(address, Landmark::Loader)) {
            (breakpoints.landmarks, breakpoints.set_for) = (None, None);
        }
        let landmarks = self.landmarks(thread, files, breakpoints)?;
        let reached = self.awaited().filter(|awaited| landmarks.contains(&(address, *awaited)));
        Ok(reached.map(|landmark| match landmark {
            Landmark::Start => Phase::Open,
            // Marks may enclose several parts of a run.
            _ if self.obeys_marks() => Phase::Waiting,
            _ => Phase::Closed(None),
        }))
    }

    /// The addresses to watch in the thread's address space, if they may have changed.
    pub fn renew(
        &mut self,
        thread: Thread,
        files: &SpaceFiles,
        breakpoints: &mut Breakpoints,
    ) -> Result<Option<Vec<Address>>> {
        let mut kinds = Vec::from_iter(self.awaited());
        kinds.extend([Landmark::Trigger, Landmark::Return].into_iter().filter(|_| self.has_trigger()));
        if !self.has_trigger() && !breakpoints.return_sites.is_empty() {
            breakpoints.return_sites.clear();
            breakpoints.lift(thread)?;
        } else if kinds.is_empty() || breakpoints.set_for.as_ref() == Some(&self.phase) {
            return Ok(None);
        }
        breakpoints.set_for = Some(self.phase.clone());
        kinds.extend(kinds.first().map(|_| Landmark::Loader));
        let watched =
            self.landmarks(thread, files, breakpoints)?.iter().filter(|(_, kind)| kinds.contains(kind));
        Ok(Some(watched.map(|(address, _)| *address).collect()))
    }

    /// Tells the user of places that were never found or reached. Returns whether there were any.
    pub fn report_misses(&self) -> bool {
        let mut missed = false;
        for (place, landmark) in
            self.finder.places.iter().filter(|(_, landmark)| !self.found.contains(landmark))
        {
            let option = match landmark {
                Landmark::Start => "--start-at",
                Landmark::Trigger => "--trigger",
                _ => "--stop-at",
            };
            match place {
                Place::Mark if *landmark == Landmark::Stop => continue,
                _ if *landmark == Landmark::Stop && self.first_opened.is_none() => continue,
                Place::Mark => say("error: the program has no PTREC_START mark"),
                Place::Address(address) => {
                    say(format_args!("error: {option}: the program has no code at {address}"))
                }
                Place::Function(name) => say(format_args!(
                    "error: {option}: no function {name:?} is in the program or its libraries; the nearest are {}",
                    self.finder.nearest_names(name).join(", ")
                )),
            }
            missed = true;
        }
        if !missed && self.first_opened.is_none() {
            say("warning: no thread reached the window's start, so nothing was recorded");
        }
        missed
    }

    fn awaited(&self) -> Option<Landmark> {
        match self.phase {
            Phase::Waiting => Some(Landmark::Start),
            Phase::Open => self.place(Landmark::Stop).map(|_| Landmark::Stop),
            Phase::Closed(_) => None,
        }
    }

    fn place(&self, wanted: Landmark) -> Option<&Place> {
        self.finder.places.iter().find(|(_, landmark)| *landmark == wanted).map(|(place, _)| place)
    }

    fn landmarks<'a>(
        &mut self,
        thread: Thread,
        files: &SpaceFiles,
        breakpoints: &'a mut Breakpoints,
    ) -> Result<&'a [(Address, Landmark)]> {
        if breakpoints.landmarks.is_none() {
            let mut landmarks = self.finder.find(thread, &files.maps)?;
            landmarks.extend(breakpoints.return_sites.iter().map(|site| (*site, Landmark::Return)));
            for (_, landmark) in &landmarks {
                self.found.extend((!self.found.contains(landmark)).then_some(*landmark));
            }
            breakpoints.landmarks = Some(landmarks);
        }
        Ok(breakpoints.landmarks.as_deref().unwrap_or_default())
    }
}
