//! `--vm-disk`: file syscalls that run a disk's file system.

use crate::support::guest::Guest;
use crate::{STATIC, convert_whole};

#[test]
fn each_write_to_the_disk_is_one_call_into_ext4() {
    let Some(guest) = Guest::new() else { return };
    let program = guest.compile("guest/writes_blocks.c", &STATIC);
    guest.vm(&["--vm-disk", "ext4", "--kernel", "--", &program, "/mnt/blocks"]).success();
    let trace = convert_whole(&guest, "out");
    assert!(trace.info().facts.contains(&("disk".to_owned(), "ext4 at /mnt".to_owned())));

    let profile = guest.json(&["profile", "--top", "100000", "out"]);
    let calls_of = |function: &str| {
        let row = profile["rows"].as_array().unwrap().iter().find(|row| row["function"] == function);
        row.map(|row| row["calls"].as_u64().unwrap())
    };
    assert_eq!(calls_of("ext4_file_write_iter"), Some(20));
    assert_eq!(calls_of("ext4_sync_file"), Some(1));
    assert!(calls_of("submit_bio").is_some(), "nothing reached the block layer");
}
