use crate::*;

compared_with_step!("threads": every_way_to_make_a_process);
run_under_both!("threads":
    run_in_parallel, fork_while_threads_run, exec_from_other_thread, exit_group_while_others_run, closes_all_descriptors,
);

#[test]
fn thousands_of_short_threads() {
    let scratch = Scratch::new();
    let program = scratch.compile("threads/thousands_of_short_threads.c", &["-O1"]);
    let summary = runs_unchanged(&scratch, "soft", &[&program]);
    let threads = summary["threads"].as_array().unwrap();
    assert_eq!(threads.len(), 2001);
    assert!(threads.iter().all(|thread| thread["instructions"].as_u64().unwrap() > 0));
    assert_eq!(calls_of(&scratch, "soft", "exit"), 2000);
}

#[test]
fn child_outlives_parent() {
    let scratch = Scratch::new();
    record_with(&scratch, "soft", &[&scratch.compile("threads/child_outlives_parent.c", &[])]).success();
    assert!(scratch.path("orphan").exists());
    convert_whole(&scratch, "soft");
    assert_eq!((calls_of(&scratch, "soft", "creat"), calls_of(&scratch, "soft", "exit_group")), (1, 2));
}
