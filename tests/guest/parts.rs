//! Snapshots and address filters of the `pt` engine.

use crate::STATIC;
use crate::support::guest::Guest;
use crate::support::parts::*;

#[test]
fn snapshots_triggers_and_address_filters() {
    let Some(guest) = Guest::new() else { return };
    guest.compile_as("static", PROGRAM, &STATIC);
    guest.compile_as("dynamic", PROGRAM, &["-O1"]);
    let [crashed @ .., triggered, whole, function, module] = guest.shell([
        "ptrec -o crashed --no-kernel -- ./static 600000 crash",
        "ptrec -o last --no-kernel --snapshot 1M -- ./static 600000 crash",
        "ptrec -o triggered --no-kernel --snapshot 16K --trigger request --slower-than 350ms -- ./static 100 slow",
        "setarch -R ptrec -o whole --no-kernel -- ./dynamic 5000",
        "setarch -R ptrec -o function --only request -- ./dynamic 5000",
        "setarch -R ptrec -o module --only libc -- ./dynamic 5000",
    ]);
    for outcome in crashed {
        outcome.exits_with(139).says("pt engine");
    }
    for outcome in [whole, function, module] {
        outcome.success();
    }
    assert_snapshot_is_the_tail(&guest, "last", "crashed");
    assert_holds_the_slow_call(&guest, "triggered", triggered);
    assert_only_equals_filtering(&guest, "function", "whole", ["--function", "request"]);
    assert_only_equals_filtering(&guest, "module", "whole", ["--module", "libc"]);
}
