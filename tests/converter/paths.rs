use crate::execution::Execution;
use crate::support::{Scratch, assert_same_addresses};
use crate::{DECODERS, convert, read};

/// `PATH_SEEDS` asks for more.
const SEEDS: u64 = 45;

#[test]
fn both_decoders_find_random_paths_in_any_packet_layout() {
    let scratch = Scratch::new();
    for seed in 0..std::env::var("PATH_SEEDS").map_or(SEEDS, |count| count.parse().unwrap()) {
        let execution = Execution::new(seed, [8, 40, 400][seed as usize % 3], 6000);
        for decoder in DECODERS {
            println!("seed {seed}, decoder {decoder}");
            convert(&scratch, &execution.encoder.bytes, &execution.graph.regions, &["--decoder", decoder])
                .success();
            assert_same_addresses(&scratch.addresses(&["trace"]), &execution.path);
            let checked = scratch.json(&["check", "trace"]);
            let gaps = checked["gaps"].as_u64().unwrap();
            // Overflows with no instruction between them are one gap.
            assert!(gaps <= execution.overflows && (gaps == 0) == (execution.overflows == 0), "{gaps} gaps");
        }
    }
}

#[test]
fn the_number_of_jobs_does_not_change_the_file() {
    let (scratch, execution) = (Scratch::new(), Execution::new(2, 300, 4_000_000));
    assert!(execution.encoder.bytes.len() > 3 << 20, "only {} bytes", execution.encoder.bytes.len());
    let [one, two, many] = ["1", "2", "16"].map(|jobs| {
        convert(&scratch, &execution.encoder.bytes, &execution.graph.regions, &["--jobs", jobs]).success();
        read(&scratch, "trace")
    });
    assert!(one == two && one == many);
    assert_same_addresses(&scratch.addresses(&["trace"]), &execution.path);
}
