//! The one interface between the supervisor and the ways of recording.

pub mod observer;
pub mod pt;
pub mod software;
pub mod vm;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use ptrec_raw::{Address, EventKind, FatalSignal, GapCause, Header, Pid, Tid};

use crate::linux::{Bell, SpaceFiles, Stop, Tracee};
use crate::only::Only;
use crate::options::{EngineName, Options};
use crate::output::Output;
use crate::{machine, perf, say};

/// Records the threads that the supervisor hands it. All calls come from the supervisor's thread.
///
/// An error about a thread ends the recording of its process, with the error as the gap's cause. So does a panic.
/// [`Engine::end`] must then leave the thread with its own registers. Errors that only say that a thread has died are ignored.
pub trait Engine {
    /// Starts recording a thread, which is stopped before an instruction.
    fn begin(&mut self, thread: Thread, origin: Origin, files: &SpaceFiles) -> Result<()>;

    /// The thread is stopped before the first instruction of a new program. Its id was `former`.
    /// Without `files` its memory cannot be read, and the supervisor is about to let it go.
    fn exec(&mut self, thread: Thread, former: Tid, path: &[u8], files: Option<&SpaceFiles>) -> Result<()>;

    /// The thread has stopped. If it can, the engine leaves it between two instructions with its own registers.
    fn stopped(&mut self, _thread: Thread, _stop: &Stop) -> Result<Verdict> {
        Ok(Verdict::default())
    }

    /// Lets a stopped thread run on, recorded.
    fn resume(&mut self, thread: Thread) -> Result<()> {
        Ok(thread.tracee.resume()?)
    }

    /// Adds an event to a stopped thread's stream.
    fn note(&mut self, thread: Thread, event: EventKind);

    /// Finishes a thread's stream. Unless the thread [`Ending::Vanished`], it is stopped.
    fn end(&mut self, thread: Thread, ending: Ending);

    /// Asks the engine to stop threads of this one's address space before these addresses.
    /// If it cannot, it returns false and the supervisor plants breakpoints.
    fn watch(&mut self, _thread: Thread, _addresses: &[Address]) -> bool {
        false
    }

    /// Does work that needs no stopped thread. Called when the bell rings, and at least every 20 ms.
    fn poll(&mut self) {}

    /// Does a little of what can wait, and returns how soon it wants to do more.
    fn work(&mut self) -> Duration {
        Duration::MAX
    }

    /// What to say if the code that `--only` names was never found.
    fn missed_code(&self) -> Option<String> {
        None
    }

    /// Writes what is left, after every thread has ended. Returns warnings for the user.
    fn finish(self: Box<Self>) -> Vec<String> {
        Vec::new()
    }
}

/// A thread that the supervisor follows.
#[derive(Clone, Copy, Debug)]
pub struct Thread {
    pub pid: Pid,
    pub tracee: Tracee,
}

impl Thread {
    pub fn tid(self) -> Tid {
        self.tracee.0
    }
}

/// Where a thread comes from.
#[derive(Clone, Copy, Debug)]
pub enum Origin {
    /// It is about to run the first instruction of the command.
    Launched,
    /// It ran before, unrecorded, and no recorded thread shares its address space.
    Running,
    /// It shares the address space of this recorded thread.
    Sharing(Tid),
    /// It has a copy of the address space of this recorded thread.
    Forked(Tid),
}

/// What a stop turned out to be.
#[derive(Clone, Copy, Debug, Default)]
pub struct Verdict {
    /// The stop was the engine's own trap, and its signal is not for the program.
    pub own_trap: bool,
    /// The engine is in the middle of an instruction, and the thread can only be resumed.
    pub unfinished: bool,
}

/// Why a thread's stream ends.
#[derive(Clone, Debug)]
pub enum Ending {
    /// The thread is exiting.
    Exit,
    /// The thread died without a last stop: of this signal, unless another thread has been marked with it.
    Vanished(Option<Box<FatalSignal>>),
    /// The thread runs on unrecorded: on purpose, or else leaving a gap with this cause.
    Detach(Option<GapCause>),
}

/// Something that a program does and an engine cannot follow. Any other error ends the recording in the same way.
#[derive(Debug, Default, thiserror::Error)]
#[error("{reason}")]
pub struct Unsupported {
    pub reason: &'static str,
    /// The signal that the thread stopped for, which is the program's.
    pub pending_signal: Option<i32>,
    /// A thread that this one is about to trace, and which must be let go first.
    pub wants_to_trace: Option<Tid>,
}

/// An engine that has been found usable, and waits for its recording.
pub struct Choice {
    pub header: Header,
    /// Whether threads cannot survive the supervisor's death.
    pub alters_program: bool,
    pub start: Box<Start>,
}

type Start = dyn FnOnce(Arc<Output>, Arc<Bell>) -> Result<Box<dyn Engine>>;

/// Picks the engine, and refuses options that it cannot honour.
pub fn choose(options: &Options) -> Result<Choice> {
    let name = match options.engine {
        EngineName::Pt | EngineName::Vm => return choose_pt(options),
        EngineName::Auto if options.pt.kernel_option().is_some() => return choose_pt(options),
        EngineName::Auto if options.repeatable || options.cpuid.is_some() => EngineName::Soft,
        EngineName::Auto => match perf::access::unit() {
            Ok(_) => return choose_pt(options),
            // Having no PT is the usual case, and the last line names the engine anyway.
            Err(_) if !perf::access::has_unit() => EngineName::Soft,
            Err(obstacle) => {
                say(format_args!("using the soft engine, because {} (see ptrec --check)", obstacle.cause));
                EngineName::Soft
            }
        },
        name => name,
    };
    if let Some(option) = options.pt.kernel_option() {
        bail!(
            "{option} needs kernel code, which the {} engine cannot record; use --engine pt or vm",
            name.as_str()
        );
    }
    refuse_pt_settings(options, name)?;
    let settings = software::Settings::new(options, name == EngineName::Soft)?;
    let (mut header, only) = (machine::header(name, options), options.only.as_deref().map(Only::new));
    header.facts.extend(settings.facts());
    let reason = format!(
        "the {} engine sees only user code; record with `ptrec --kernel` on a CPU with Intel PT, \
         or with `ptrec --engine vm --kernel` on any",
        name.as_str()
    );
    header.facts.push(("no-kernel-code".to_owned(), reason));
    Ok(Choice {
        header,
        alters_program: true,
        start: Box::new(move |output, bell| {
            Ok(Box::new(software::Software::new(settings, only, output, bell)))
        }),
    })
}

/// The software engines have no PT unit to set up. `auto` only says so, because one command line may well be meant
/// for machines with and without PT.
fn refuse_pt_settings(options: &Options, engine: EngineName) -> Result<()> {
    for setting in options.pt.arguments().filter(|setting| setting != "--no-kernel") {
        let (setting, engine) = (setting.display(), engine.as_str());
        if options.engine != EngineName::Auto {
            bail!("{setting} sets up a PT unit, and the {engine} engine uses none; use --engine pt or vm");
        }
        say(format_args!(
            "warning: {setting} applies only to Intel PT, and the {engine} engine is recording"
        ));
    }
    Ok(())
}

fn choose_pt(options: &Options) -> Result<Choice> {
    refuse_repeatable(options)?;
    let unit = perf::access::unit().context("the pt engine cannot work here")?;
    pt::choose(unit, &options.pt, options.only.as_deref().map(Only::new), hardware_header(options))
}

pub fn hardware_header(options: &Options) -> Header {
    let name = if options.engine == EngineName::Vm { EngineName::Vm } else { EngineName::Pt };
    let mut header = machine::header(name, options);
    header.facts.extend(options.vm.facts());
    header
}

/// A PT unit only watches, so it cannot change what the program sees.
pub fn refuse_repeatable(options: &Options) -> Result<()> {
    if options.repeatable || options.cpuid.is_some() {
        bail!("--repeatable and --cpuid need --engine soft or step");
    }
    Ok(())
}
