//! Runs the commands that the README and the guide show: every block that is marked `sh`.

mod support;

use std::fs;
use std::os::unix::fs::symlink;

use support::guest::Guest;
use support::{Scratch, binary, project_file};

fn blocks(page: &str) -> Vec<String> {
    let text = fs::read_to_string(project_file(page)).unwrap();
    let blocks = text.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0.to_owned());
    let blocks: Vec<String> = blocks.collect();
    assert!(!blocks.is_empty(), "{page} shows no commands");
    blocks
}

fn needs_guest(block: &str) -> bool {
    block.contains("--engine vm") || block.contains("perf record")
}

/// One line at a time, since a shell's `-e` overlooks a failure before `&&`.
fn run(scratch: &Scratch, lines: &str) {
    let path = format!("{}:{}", binary("").display(), std::env::var("PATH").unwrap());
    for line in lines.lines() {
        support::run(scratch.command("bash", &["-c", line]).env("PATH", &path)).success();
    }
}

#[test]
fn the_commands_for_any_machine() {
    let scratch = Scratch::new();
    symlink(project_file("examples"), scratch.path("examples")).unwrap();
    let blocks = [blocks("README.md"), blocks("docs/guide.md")].concat();
    blocks.iter().filter(|block| !needs_guest(block)).for_each(|block| run(&scratch, block));
}

#[test]
fn the_commands_that_need_intel_pt() {
    let Some(guest) = Guest::new() else { return };
    symlink(project_file("examples"), guest.path("examples")).unwrap();
    let guide = blocks("docs/guide.md");
    run(&guest, &guide[0]);
    for block in blocks("README.md").iter().chain(&guide).filter(|block| needs_guest(block)) {
        for line in block.lines() {
            if line.starts_with("perf record") {
                let [recorded] = guest.shell([&format!("HOME=$PWD {line}")]);
                recorded.success();
            } else {
                run(&guest, line);
            }
        }
    }
}

#[test]
fn links_lead_to_files() {
    let pages = fs::read_dir(project_file("docs")).unwrap().map(|entry| entry.unwrap().path());
    for page in pages.chain([project_file("README.md")]).filter(|it| it.extension() == Some("md".as_ref())) {
        for link in fs::read_to_string(&page).unwrap().split("](").skip(1) {
            let file = link.split([')', '#']).next().unwrap();
            let is_here = file.is_empty() || file.contains("://") || page.with_file_name(file).exists();
            assert!(is_here, "{} links to {file}", page.display());
        }
    }
}
