//! The error for a mistyped name.

/// Says that there is no such name, and which are nearest.
pub(crate) fn unknown<'a>(what: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> anyhow::Error {
    match ptrec_cli::nearest_names(name, known).join(", ") {
        nearest if nearest.is_empty() => anyhow::anyhow!("no {what} is named '{name}'"),
        nearest => anyhow::anyhow!("no {what} is named '{name}'; the nearest names are: {nearest}"),
    }
}
