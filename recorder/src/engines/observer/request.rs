//! Tracepoints as the user names them.

/// An `-e`, with the filters that follow it.
#[derive(Clone, Debug)]
pub struct EventRequest {
    pub names: String,
    pub filters: Vec<String>,
}
