//! What to say when decoding fails.

use anyhow::{Error, Result, anyhow};
use ptrec_cli::printable;
use ptrec_raw::{Address, Tid};
use ptrec_trace::{Gap, GapCause};

use crate::memory::OriginId;
use crate::source::Source;

const MOST_LISTED: usize = 40;

/// Fails if a gap is the decoder's, and not one that recording left.
pub fn check_gap(
    source: &Source,
    tid: Tid,
    (gap, bytes, origin): &(Gap, Vec<u8>, Option<OriginId>),
) -> Result<()> {
    use GapCause::{BadPacket, InvalidInstruction, Mismatch, MissingCode};
    if source.is_damaged || !matches!(gap.cause, MissingCode | Mismatch | InvalidInstruction | BadPacket) {
        return Ok(());
    }
    let failure =
        describe(source, &gap.cause.to_string(), tid, gap.address, bytes, *origin, "mark it as a gap");
    Err(match missing_files(source).filter(|_| gap.cause == MissingCode) {
        Some(list) => anyhow!("{failure}. {list}"),
        None => anyhow!(failure),
    })
}

pub fn unknown_instruction(
    source: &Source,
    tid: Tid,
    address: Address,
    bytes: &[u8],
    origin: OriginId,
) -> Error {
    anyhow!(describe(
        source,
        "unknown instruction",
        tid,
        Some(address),
        bytes,
        Some(origin),
        "keep it as <unknown>"
    ))
}

/// A list of the mapped files that cannot be had, if there are any.
pub fn missing_files(source: &Source) -> Option<String> {
    let missing = source.memory.missing_files();
    let line = |(path, error): (&&[u8], _)| {
        format!("\n  {}", printable(&format!("{}: {error}", String::from_utf8_lossy(path))))
    };
    let lines: String = missing.iter().take(MOST_LISTED).map(line).collect();
    let more = missing
        .len()
        .checked_sub(MOST_LISTED + 1)
        .map_or(String::new(), |more| format!("\n  and {} more", more + 1));
    let hint =
        if source.info.engine == "perf" { " (--symfs DIR or `perf archive` supplies them)" } else { "" };
    (!missing.is_empty()).then(|| format!("These files are missing{hint}:{lines}{more}"))
}

fn describe(
    source: &Source,
    cause: &str,
    tid: Tid,
    address: Option<Address>,
    bytes: &[u8],
    origin: Option<OriginId>,
    remedy: &str,
) -> String {
    let address = address.map_or("an unknown address".to_owned(), |address| address.to_string());
    let bytes: Vec<String> = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    let bytes = if bytes.is_empty() { "no bytes".to_owned() } else { format!("bytes {}", bytes.join(" ")) };
    let path = origin.map(|origin| String::from_utf8_lossy(&source.memory.origins[origin.0 as usize].path));
    let module = printable(path.as_deref().unwrap_or("no known module"));
    format!(
        "decode failure: {cause} in thread {tid} at {address} ({bytes}, in {module}); no trace was written. \
         Pass --ignore-decode-failures to {remedy} and go on"
    )
}
