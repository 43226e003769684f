//! The one interface between the supervisor and the ways of recording.

pub mod interface;
pub mod observer;
pub mod only;
pub mod pt;
pub mod software;
pub mod vm;

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use ptrec_raw::Header;

use crate::linux::Bell;
#[allow(unused_imports)] // TEMPORARY
pub use crate::linux::Thread;
use crate::options::{EngineName, Options};
use crate::output::Output;
use crate::{machine, perf, say};
#[allow(unused_imports)] // TEMPORARY
pub use interface::{Ending, Engine, Origin, StopOutcome as Verdict, Unsupported};
use only::Only;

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
