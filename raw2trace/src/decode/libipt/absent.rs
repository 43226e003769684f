//! Stands in for libipt in a build without it, where the command line refuses to choose it.

use ptrec_trace::{Encoding, GapCause, Mode};

use super::follower::Follower;

#[derive(Default)]
pub struct Libipt {}

impl Libipt {
    pub fn walk(&mut self, follower: &mut Follower, _segment: &[u8], _offset: usize) {
        follower.lose(GapCause::Unsupported("this build has no libipt".to_owned()));
    }
}

/// Only libipt knows the length of an instruction that iced does not.
pub fn measure(_bytes: &[u8], _mode: Mode) -> Option<Encoding> {
    None
}
