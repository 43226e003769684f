//! Stands in for libipt in a build without it, where the command line refuses to choose it.

use ptrec_trace::GapCause;

use super::follower::Follower;

#[derive(Default)]
pub struct Libipt {}

impl Libipt {
    pub fn walk(&mut self, follower: &mut Follower, _segment: &[u8], _offset: usize) {
        follower.lose(GapCause::Unsupported("this build has no libipt".to_owned()));
    }

    pub fn confirms(&mut self, _follower: &Follower, _period: &[u8]) -> bool {
        false
    }
}
