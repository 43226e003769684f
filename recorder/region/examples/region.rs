//! Records one sort and nothing around it: `cargo run --example region -- out`, with `ptrec` installed.

use std::hint::black_box;
use std::process::ExitCode;

#[inline(never)]
fn make_numbers() -> Vec<u32> {
    (0..black_box(10_000)).map(|n| n * 7919 % 10_007).collect()
}

#[inline(never)]
fn sort_numbers(numbers: &mut [u32]) {
    numbers.sort_unstable();
}

fn main() -> ExitCode {
    let folder = std::env::args_os().nth(1).unwrap_or("out".into());
    let mut numbers = make_numbers();
    match ptrec_region::record(folder, || sort_numbers(&mut numbers)) {
        Ok(((), recording)) => {
            println!("the median is {}\n{}", numbers[numbers.len() / 2], recording.summary());
            if recording.is_complete() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
        }
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
