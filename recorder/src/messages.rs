//! What ptrec tells the user, on standard error.

use std::collections::BTreeSet;
use std::fmt::Display;

use parking_lot::Mutex;

/// Prints a message after `ptrec: `.
pub fn say(message: impl Display) {
    ptrec_cli::say("ptrec", message);
}

/// Says something that holds for the whole run, unless it has been said.
pub fn say_once(message: impl Display) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if SAID.lock().insert(message.to_string()) {
        say(message);
    }
}
