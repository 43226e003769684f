//! Accesses of threads, processes and parts of a run, on a program each of whose stores gives the address of the next.

use std::collections::BTreeMap;
use std::io::Read;
use std::process::{Child, Stdio};

use super::*;

const TABLE_BYTES: u64 = 1 << 20;
/// Stepping is slow.
const ENGINES_AND_STORES: [(&str, usize); 2] = [("soft", 4000), ("step", 50)];

fn next_index(index: u64) -> u64 {
    (index * 1_664_525 + 1_013_904_223) % TABLE_BYTES
}

fn index_after(stores: usize) -> u64 {
    (0..stores).fold(0, |index, _| next_index(index))
}

/// Stores of one thread that follow each other as the program makes them.
#[derive(Debug, PartialEq)]
struct Walk {
    stores: usize,
    next: u64,
}

/// A walk of so many stores, which ends with the thread's store number `last`.
fn walk(stores: usize, last: usize) -> Walk {
    Walk { stores, next: index_after(last) }
}

struct Walker {
    scratch: Scratch,
    path: String,
}

impl Walker {
    fn new() -> Self {
        Self::in_folder(Scratch::new())
    }

    fn in_folder(scratch: Scratch) -> Self {
        Self { path: scratch.compile("memory/walker.c", &STATIC), scratch }
    }

    #[track_caller]
    fn record(&self, options: &[&str], mode: &str, stores: usize) -> Outcome {
        self.scratch.record(
            "out",
            &[&["--memory"], options].concat(),
            &[&self.path, mode, &stores.to_string()],
        )
    }

    /// Starts it unrecorded, and waits until it may be attached to.
    fn start_endless(&self, stores: usize) -> Endless {
        let mut command = self.scratch.command(&self.path, &["endless", &stores.to_string()]);
        let mut endless = Endless(command.stdout(Stdio::piped()).spawn().unwrap());
        endless.0.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        endless
    }

    /// The walks of each thread in turn, from a recording that must have so many gaps.
    #[track_caller]
    fn walks(&self, gaps: u64) -> Vec<Walk> {
        assert_eq!(convert(&self.scratch, "out")["gaps"], gaps);
        let table = address_of(&self.scratch, &self.path, "table");
        let mut threads = BTreeMap::<_, Vec<Walk>>::new();
        for_each_retired(&self.scratch, "out", |thread, retired| {
            let indexes = retired.accesses.iter().map(|access| access.address.0.wrapping_sub(table));
            for index in indexes.filter(|index| *index < TABLE_BYTES) {
                let walks = threads.entry(thread).or_default();
                let stores = walks.pop_if(|walk| walk.next == index).map_or(0, |walk| walk.stores);
                walks.push(Walk { stores: stores + 1, next: next_index(index) });
            }
        });
        threads.into_values().flatten().collect()
    }

    /// The length of the only walk.
    #[track_caller]
    fn one_walk(&self, gaps: u64) -> usize {
        let [walk] = self.walks(gaps).try_into().unwrap();
        walk.stores
    }

    fn bytes_of_addresses(&self) -> u64 {
        self.scratch.path("out/threads/0.mem").metadata().map_or(0, |file| file.len())
    }
}

struct Endless(Child);

impl Drop for Endless {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

#[test]
fn threads_fork_and_exec() {
    let walker = Walker::new();
    for (engine, stores) in ENGINES_AND_STORES {
        walker.record(&["--engine", engine], "family", stores).success();
        let [once, thrice] = [stores, 3 * stores];
        assert_eq!(walker.walks(0), [once, once, once, once, thrice].map(|stores| walk(stores, stores)));
    }
}

#[test]
fn a_window() {
    let walker = Walker::new();
    for (engine, stores) in ENGINES_AND_STORES {
        let options = ["--engine", engine, "--start-at", "second_walk", "--stop-at", "third_walk"];
        walker.record(&options, "thrice", stores).success();
        assert_eq!(walker.walks(0), [walk(stores, 2 * stores)]);
    }
}

#[test]
fn only_one_function() {
    let walker = Walker::new();
    for (engine, stores) in ENGINES_AND_STORES {
        walker.record(&["--engine", engine, "--only", "store"], "thrice", stores).success();
        assert_eq!(walker.walks(0), [walk(3 * stores, 3 * stores)]);
    }
    walker.record(&["--only", "walk"], "thrice", 4000).success();
    assert_eq!(walker.walks(0), []);
}

#[test]
fn attaching() {
    let walker = Walker::new();
    let endless = walker.start_endless(1000);
    for engine in ["soft", "step"] {
        let window = ["--start-at", "store", "--duration", "50ms"];
        let options = ["--memory", "--engine", engine, "-p", &endless.0.id().to_string()];
        walker.scratch.ptrec(&[&options[..], &window].concat()).success();
        assert!(walker.one_walk(0) > 0);
    }
}

#[test]
fn a_snapshot_has_the_last_accesses() {
    let walker = Walker::new();
    walker.record(&["--snapshot", "16K"], "crash", 200_000).exits_with(128 + libc::SIGSEGV);
    let [last] = walker.walks(0).try_into().unwrap();
    assert!((1000..300_000).contains(&last.stores) && last.next == index_after(600_000), "{last:?}");
}

#[test]
fn snapshots_that_meet_lose_no_access() {
    let walker = Walker::new();
    for (engine, stores) in ENGINES_AND_STORES {
        let options = ["--engine", engine, "--snapshot", "64M", "--trigger", "walk"];
        walker.record(&options, "thrice", stores).success().says("snapshot 3");
        assert_eq!(walker.walks(0), [walk(3 * stores, 3 * stores)]);
    }
}

#[test]
fn snapshots_that_lie_apart_each_have_their_own() {
    let walker = Walker::new();
    walker.record(&["--snapshot", "4K", "--trigger", "walk"], "thrice", 400_000).success();
    let ends = Vec::from_iter(walker.walks(0).iter().map(|walk| walk.next));
    assert_eq!(ends, [400_000, 800_000, 1_200_000].map(index_after));
}

#[test]
fn a_snapshot_is_bounded_where_there_are_no_packets() {
    const STORES: usize = 2_000_000;
    let walker = Walker::new();
    walker.record(&["--snapshot", "64K"], "without-packets", STORES).exits_with(128 + libc::SIGFPE);
    let [last] = walker.walks(0).try_into().unwrap();
    assert!(last.stores > 1000 && last.next == index_after(STORES), "{last:?}");
    assert!(walker.bytes_of_addresses() <= 2 * 8 * (64 << 10));
}

#[test]
fn max_size_counts_addresses() {
    const STORES: usize = 30_000_000;
    let walker = Walker::new();
    let recorded = walker.record(&["--max-size", "2M"], "without-packets", STORES);
    recorded.exits_with(128 + libc::SIGFPE).says("has reached --max-size");
    assert!((1 << 20..16 << 20).contains(&walker.bytes_of_addresses()), "{}", walker.bytes_of_addresses());
}

/// The one gap is for the end. Packets without their addresses would make another.
#[test]
fn a_failed_write_of_addresses_ends_the_recording() {
    let (walker, ptrec) = (Walker::new(), binary("ptrec"));
    let line = ["--fsize=1500000", ptrec.to_str().unwrap(), "--memory", &walker.path, "thrice", "2000000"];
    walker.scratch.run("prlimit", &line).exits_with(125).says("0.mem").says("File too large");
    assert!(walker.one_walk(1) > 10_000);
}

#[test]
fn a_killed_recorder_leaves_no_packets_without_addresses() {
    let walker = Walker::new();
    let endless = walker.start_endless(20_000);
    let mut ptrec = walker.scratch.command(binary("ptrec"), &["--memory", "-p", &endless.0.id().to_string()]);
    let mut ptrec = ptrec.stderr(Stdio::null()).spawn().unwrap();
    wait_until("packets are written", || {
        walker.scratch.path("out/threads/0.raw").metadata().is_ok_and(|file| file.len() > 0)
    });
    let supervisor = tracer_of(endless.0.id());
    assert_ne!(supervisor, 0);
    send_signal(supervisor, libc::SIGKILL);
    ptrec.wait().unwrap();
    assert!(walker.one_walk(1) > 0);
}

#[test]
fn an_ordinary_user_who_can_start_no_thread() {
    let (scratch, launcher) = for_ordinary_user();
    let denying = scratch.compile("linux/denying.c", &[]);
    let walker = Walker::in_folder(scratch);
    let line = [&denying, "clone3", "./ptrec", "--memory", &walker.path, "thrice", "4000"];
    walker.scratch.run(&launcher, &line).success().says("soft engine");
    assert_eq!(walker.walks(0), [walk(12_000, 12_000)]);
}

#[test]
fn without_the_option_no_address_is_written() {
    let walker = Walker::new();
    walker.scratch.trace("out", &SOFT, &[&walker.path, "thrice", "1000"]).success();
    assert!(!walker.scratch.path("out/threads/0.mem").exists());
    assert!(!Trace::open(walker.scratch.path("out")).unwrap().has_accesses());
}
