//! What a comparison has found, before it is put into words.

use serde_json::{Map, Value};

use super::parting::Parting;

/// One pair of threads, or the calls of one function.
pub struct Row {
    pub name: String,
    /// How many calls were compared, the first included.
    pub calls: Option<u64>,
    /// How many instructions of the second side were found to be the same.
    pub instructions: u64,
    pub parting: Option<Parting>,
    /// Whether all that should be compared was.
    pub is_complete: bool,
}

/// The parting that the report shows in full.
pub struct First {
    pub row: usize,
    /// Such as `The runs`, to be followed by "part".
    pub subject: String,
    /// What to call each side.
    pub labels: [String; 2],
    /// Which calls the sides are, counted from 1.
    pub calls: Option<[u64; 2]>,
    /// Harmless causes that it may have, and what to do about them.
    pub hints: Vec<String>,
}

#[derive(Default)]
pub struct Findings {
    /// Such as `The runs`, to be followed by "take the same path".
    pub subject: String,
    /// What "the same" must be followed by to be true.
    pub exception: String,
    pub has_addresses: bool,
    pub rows: Vec<Row>,
    pub first: Option<First>,
    /// Why no verdict of "same" can stand.
    pub failures: Vec<String>,
    pub notes: Vec<String>,
    /// What a verdict of "same" does not cover, besides what it never does.
    pub limits: Vec<String>,
    pub fields: Map<String, Value>,
}
