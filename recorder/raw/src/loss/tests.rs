use super::*;
use crate::Abi;

/// Reads threads written as `pid/tid@began step step ...`, with `;` between them. A step may end in `@time`.
fn lives(evidence: Evidence, story: &str) -> Vec<Life> {
    fn timed(word: &str) -> (&str, u64) {
        word.split_once('@').map_or((word, 1), |(rest, time)| (rest, 1 + time.parse::<u64>().unwrap()))
    }
    let life = |thread: &str| {
        let mut words = thread.split_whitespace().map(timed);
        let (ids, began) = words.next().unwrap();
        let (pid, tid) = ids.split_once('/').unwrap();
        let mut life = Life::new(evidence, Pid(pid.parse().unwrap()), Tid(tid.parse().unwrap()));
        life.reach(began, 0);
        let mut instructions = 0;
        for (step, time) in words {
            instructions += u64::from(step == "run");
            life.reach(time, instructions);
            let mut call = |abi, number| life.syscall(abi, Some(number), Some([0; 6]));
            match step {
                "run" => {}
                "read" => call(Abi::X86_64, 0),
                "write" => call(Abi::X86_64, 1),
                "fork" => call(Abi::X86_64, 57),
                "fork32" => call(Abi::I386, 2),
                "clone3" => call(Abi::X86_64, 435),
                "execve" => call(Abi::X86_64, 59),
                "exit" => call(Abi::X86_64, 60),
                "exit32" => call(Abi::I386, 1),
                "exit_group" => call(Abi::X86_64, 231),
                "exec" => life.exec(),
                "sigsys" => life.signal(31),
                "fatal" => life.fatal_signal(11),
                "gap" => life.unseen(),
                "snapshot" => life.snapshot(),
                "dies" => life.end(true),
                "detaches" => life.end(false),
                result => life.result(result.strip_prefix('=').unwrap().parse().unwrap()),
            }
        }
        life
    };
    story.split(';').map(life).collect()
}

fn described(losses: Vec<Loss>) -> String {
    let describe = |loss| match loss {
        Loss::NoThread => "no thread".to_owned(),
        Loss::UnexplainedEnd { thread } => format!("end of {thread}"),
        Loss::MissingChild { tid, .. } => format!("child {tid}"),
    };
    Vec::from_iter(losses.into_iter().map(describe)).join(", ")
}

#[track_caller]
fn assert_losses(cases: &[(&str, &str)]) {
    for (story, expected) in cases {
        let losses = derive(Evidence::Order, &lives(Evidence::Order, story), Some(0));
        assert_eq!(described(losses), *expected, "{story}");
    }
}

#[test]
fn a_thread_explains_its_own_end() {
    assert_losses(&[
        ("1/1 run exit dies", ""),
        ("1/1 run exit32 dies", ""),
        ("1/1 run fatal dies", ""),
        ("1/1 run detaches", ""),
        ("1/1 run gap dies", ""),
        ("1/1 run dies", "end of 0"),
        ("1/1 run write dies", "end of 0"),
        ("1/1 exit =-1 dies", "end of 0"),
        ("1/1 gap run dies", "end of 0"),
        ("1/1 execve@1 exec@2 =0 run dies@3", "end of 0"),
    ]);
}

#[test]
fn another_thread_explains_an_end_only_in_its_process_and_at_the_right_time() {
    assert_losses(&[
        ("1/1 exit_group@5 dies; 1/2 read dies@6", ""),
        ("1/1 exit_group@5 dies; 1/2 run dies@4", "end of 1"),
        ("1/1 exit_group@5 dies; 2/2 read dies@6", "end of 1"),
        ("1/1 exit@5 dies; 1/2 read dies@6", "end of 1"),
        ("1/1 read dies@4; 1/2 fatal@5 dies", ""),
        ("1/1 read dies@6; 1/2 execve@5 exec@7 exit dies", ""),
        ("1/1 execve@1 exec@2 exit@9 dies; 1/2@3 run dies@4", "end of 1"),
        ("1/1 run detaches@5; 1/2@1 read dies@6", ""),
        // An exec may have come before a snapshot's first instruction.
        ("1/1 run dies@4 ; 1/2 gap run@5 snapshot exit@9 dies", ""),
        ("1/1 run dies@6 ; 1/2 gap run@5 snapshot exit@9 dies", "end of 0"),
        ("1/1 gap run@5 snapshot dies", "end of 0"),
        ("1/1 run detaches@5; 1/1@7 run dies@8", "end of 1"),
    ]);
}

#[test]
fn the_status_explains_only_the_killing_of_the_command() {
    let lives = lives(Evidence::Order, "1/1 read dies; 2/2 read dies");
    assert_eq!(described(derive(Evidence::Order, &lives, Some(137))), "end of 1");
    assert_eq!(described(derive(Evidence::Order, &lives, Some(1))), "end of 0, end of 1");
}

#[test]
fn each_child_must_be_there_once() {
    assert_losses(&[
        ("1/1 fork@1 =2@3 exit dies; 2/2@2 exit dies", ""),
        ("1/1 fork@1 =2@3 exit dies", "child 2"),
        ("1/1 fork32 =2 clone3 =3 exit dies", "child 2, child 3"),
        ("1/1 fork =-11 exit dies", ""),
        ("1/1 fork =57 sigsys exit dies", ""),
        // The window closes during the call, or later.
        ("1/1 fork =2 detaches", ""),
        ("1/1 fork =2 run detaches", "child 2"),
        // An id is used twice.
        ("1/1 fork@1 =2@3 fork@5 =2@7 exit dies; 2/2@6 exit dies", "child 2"),
        // The parent is in another pid namespace, whose ids may be those of other threads here.
        ("7/7 fork@1 =2@3 exit dies; 8/8@2 exit dies", ""),
        ("7/7 fork@1 =9@3 fork@4 =10@6 exit dies; 8/8@2 exit dies; 9/9@5 exit dies", ""),
        ("7/7 fork@1 =2@3 exit dies; 7/8@0 exit dies", "child 2"),
        ("8/8@9 snapshot exit dies; 7/7 fork@1 =2@3 snapshot exit dies", ""),
        ("7/7 fork@1 =2@3 snapshot exit dies", "child 2"),
    ]);
}

#[test]
fn less_evidence_demands_less() {
    let story = "1/1 fork =3 run exit_group@5 dies; 1/2@9 run dies@9; 4/4 fork =5 fork =6 run dies";
    for (evidence, expected) in
        [(Evidence::Syscalls, "end of 2, child 6"), (Evidence::Threads, ""), (Evidence::Unsupervised, "")]
    {
        assert_eq!(described(derive(evidence, &lives(evidence, story), None)), expected);
    }
    assert_eq!(derive(Evidence::Threads, &[], None), [Loss::NoThread]);
    assert_eq!(derive(Evidence::Unsupervised, &[], None), []);
}
