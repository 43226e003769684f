//! Compares an engine's trace of a program with that of the `step` engine.

use anyhow::{Context, Result, bail, ensure};
use ptrec_cli::grouped;
use ptrec_raw::Address;

use super::workspace::{Program, Run};

/// The addresses that the program runs.
pub fn under_step(program: &Program) -> Result<Vec<Address>> {
    let expected = addresses(&program.record("expected", &["--engine=step".into()])?)?;
    ensure!(!expected.is_empty(), "the step engine's trace is empty");
    Ok(expected)
}

/// Fails unless the user code is exactly what is expected. Otherwise says how much agrees.
pub fn compare(run: &Run, expected: &[Address]) -> Result<String> {
    let (kernel, user): (Vec<_>, Vec<_>) =
        addresses(run)?.into_iter().partition(|address| address.is_kernel());
    if let Some(at) = (0..user.len().max(expected.len())).find(|&at| user.get(at) != expected.get(at)) {
        let [found, wanted] =
            [user.get(at), expected.get(at)].map(|it| it.map_or("the end".to_owned(), Address::to_string));
        bail!("user instruction {at} is at {found}, and under step at {wanted}");
    }
    let mut agreement = format!("{} user instructions match", grouped(user.len() as u64));
    if !kernel.is_empty() {
        agreement += &format!(", and {} kernel instructions decode", grouped(kernel.len() as u64));
    }
    Ok(agreement)
}

fn addresses(run: &Run) -> Result<Vec<Address>> {
    run.convert(&[])?;
    let parse = |line| {
        u64::from_str_radix(line, 16).map(Address).with_context(|| format!("ptreport listed {line:?}"))
    };
    run.ptreport(&["view", "--fields", "ip"])?.lines().map(parse).collect()
}
