//! Turns flags into settings: chooses the way to record, and refuses what it cannot honour.
//!
//! clap refuses the combinations that are wrong under every engine. The rest depend on the engine, and so on the
//! machine, and are refused here. This tries what it chooses, such as opening a PT event, so that a failure comes before
//! the command has started. It starts no thread, since the front process has yet to fork.

mod engine;
mod guest;
mod header;
mod observer;
mod pt;

use std::time::Duration;

use anyhow::{Result, bail};
use ptrec_raw::{Header, Tid};

use super::flags::{EngineName, Flags};
use crate::linux::{CommandSettings, procfs};
use crate::session::{
    Method, ObservedSettings, ObservedSubject, RecordingSettings, SessionSettings, SnapshotSettings,
    SupervisedSettings, SupervisedSubject,
};
use crate::supervisor::{LocationSpec, TriggerSettings, WindowSettings};
pub use guest::{GuestRun, guest_settings};
pub use header::NO_KERNEL_CODE;

pub enum WayToRecord {
    /// A session on this machine, which may itself be a guest.
    Here(Box<SessionSettings>),
    /// The same command line, run by another ptrec in a guest.
    InGuest(Box<GuestRun>),
}

/// Chooses among all the ways to record.
pub fn way_to_record(flags: &Flags) -> Result<WayToRecord> {
    if flags.memory {
        refuse_what_sees_no_addresses(flags)?;
    }
    if flags.starts_guest() {
        return Ok(WayToRecord::InGuest(Box::new(guest::resolve(flags)?)));
    }
    procfs::check_namespace()?;
    if flags.engine != EngineName::Vm
        && let Some(flag) = flags.vm.first_given()
    {
        bail!("{flag} needs --engine vm, since no other engine has a guest");
    }
    let follows_no_thread = flags.engine == EngineName::None
        || flags.observer.is_whole_machine()
        || flags.observer.live
        || !flags.observer.filter_pids.is_empty();
    let (method, header) = if follows_no_thread { observed(flags)? } else { supervised(flags)? };
    let recording = RecordingSettings {
        folder: flags.output.clone(),
        header,
        duration: flags.duration,
        max_size: flags.max_size,
        prints_statistics: flags.stats,
    };
    Ok(WayToRecord::Here(Box::new(SessionSettings { recording, method })))
}

/// Only the software engines see addresses, and they follow one program's user code.
fn refuse_what_sees_no_addresses(flags: &Flags) -> Result<()> {
    if !matches!(flags.engine, EngineName::Auto | EngineName::Soft | EngineName::Step) {
        bail!(
            "--memory needs --engine soft or step, since the {} engine sees no memory addresses",
            flags.engine
        );
    }
    if let Some(flag) = flags.pt.kernel_flag() {
        bail!(
            "--memory cannot go with {flag}, since the engines that see memory addresses see no kernel code"
        );
    }
    if flags.observer.is_whole_machine() {
        bail!("--memory follows one program's code, so it cannot go with -a or --cpu");
    }
    if flags.observer.live {
        bail!("--memory cannot go with --live, which records no instructions");
    }
    Ok(())
}

fn supervised(flags: &Flags) -> Result<(Method, Header)> {
    let (engine, header) = engine::resolve(flags)?;
    let subject = match flags.pid {
        Some(pid) => SupervisedSubject::Process { id: Tid(pid), has_handshake: flags.handshake },
        None => SupervisedSubject::Command(command(flags)),
    };
    let window = WindowSettings {
        start: flags.start_at.as_deref().map(LocationSpec::parse),
        stop: flags.stop_at.as_deref().map(LocationSpec::parse),
        ignores_marks: flags.ignore_marks,
    };
    let trigger = flags.trigger.as_deref().map(|function| TriggerSettings {
        function: LocationSpec::parse(function),
        slower_than: flags.slower_than.unwrap_or(Duration::ZERO),
        max_snapshots: flags.max_snapshots,
    });
    let snapshots = flags.snapshot.map(|size| SnapshotSettings { size, trigger });
    let tracepoints = observer::beside(flags, &engine)?;
    let settings = SupervisedSettings { subject, engine, window, snapshots, tracepoints };
    Ok((Method::Supervised(Box::new(settings)), header))
}

fn observed(flags: &Flags) -> Result<(Method, Header)> {
    let (observer, header) = observer::alone(flags)?;
    let subject = match flags.pid {
        Some(pid) => ObservedSubject::Process(Tid(pid)),
        None if !flags.observer.is_whole_machine() => ObservedSubject::Command(command(flags)),
        None if flags.command.is_empty() => ObservedSubject::Machine,
        None => ObservedSubject::MachineDuring(command(flags)),
    };
    Ok((Method::Observed(Box::new(ObservedSettings { subject, observer })), header))
}

fn command(flags: &Flags) -> CommandSettings {
    CommandSettings {
        words: flags.command.clone(),
        user: flags.run_as.clone(),
        has_fixed_addresses: flags.repeatable,
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn resolve(arguments: &str) -> Result<WayToRecord> {
        way_to_record(&Flags::try_parse_from(["ptrec"].into_iter().chain(arguments.split(' ')))?)
    }

    fn session(arguments: &str) -> SessionSettings {
        match resolve(arguments).unwrap() {
            WayToRecord::Here(session) => *session,
            WayToRecord::InGuest(_) => panic!("{arguments} starts a guest"),
        }
    }

    #[test]
    fn what_an_engine_cannot_honour_is_refused() {
        for (arguments, reason) in [
            ("--engine soft --kernel true", "--kernel needs kernel code, which the soft engine cannot"),
            ("--engine step --timing fine true", "--timing=fine sets up a PT unit, and the step engine"),
            ("--engine soft --vm-cpus 1 true", "--vm-cpus needs --engine vm"),
            ("--engine pt --repeatable true", "--repeatable and --cpuid need --engine soft or step"),
            ("--engine vm --cpuid v2 true", "--repeatable and --cpuid need --engine soft or step"),
            ("--engine none --cpuid v2 true", "--repeatable and --cpuid need --engine soft or step"),
            ("--engine vm -p 1", "the vm engine cannot attach"),
            ("--engine vm --vm-unrecorded -a", "--vm-unrecorded needs a command"),
            ("--engine none --start-at main true", "--start-at follows one program's code"),
            ("--engine none --no-user true", "--no-user selects instructions"),
            ("-a --snapshot 1M", "--snapshot follows one program's code"),
            ("--engine soft --live -e sched_switch true", "--live records no instructions"),
            ("--filter-pids 1 true", "--filter-pids needs -a or --cpu"),
            ("--check --stats", "cannot be used with"),
            ("--self-test --memory", "cannot be used with"),
            ("--memory --engine pt true", "the pt engine sees no memory addresses"),
            ("--memory --engine vm true", "the vm engine sees no memory addresses"),
            ("--memory --engine none true", "the none engine sees no memory addresses"),
            ("--memory --kernel true", "--memory cannot go with --kernel"),
            ("--memory -a", "cannot go with -a or --cpu"),
            ("--memory --live -e sched_switch true", "--memory cannot go with --live"),
            ("--memory --filter-pids 1 true", "--filter-pids needs -a or --cpu"),
        ] {
            let refusal = resolve(arguments).err().unwrap_or_else(|| panic!("{arguments} is accepted"));
            assert!(refusal.to_string().contains(reason), "{arguments}: {refusal}");
        }
    }

    #[test]
    fn the_engine_decides_the_way_to_record() {
        assert!(matches!(resolve("--engine vm true"), Ok(WayToRecord::InGuest(_))));
        assert!(matches!(session("--engine step true").method, Method::Supervised(_)));
        assert!(matches!(session("--engine none true").method, Method::Observed(_)));
    }

    #[test]
    fn the_header_says_how_the_recording_was_made() {
        let header = session("--cpuid v1 --only main --duration 2s true").recording.header;
        let settings = header.settings.unwrap();
        assert_eq!((header.engine.as_str(), header.is_filtered), ("soft", true));
        assert_eq!(settings.cpuid.as_deref(), Some("x86-64-v1"));
        assert_eq!(settings.duration_nanos, Some(2_000_000_000));
        assert!(settings.has_user_code && !settings.has_kernel_code && !header.has_addresses);

        let header = session("--memory true").recording.header;
        assert_eq!((header.engine.as_str(), header.has_addresses), ("soft", true));
    }
}
