//! Runs the commands that the README and the guide show: every block that is marked `sh`.

mod support;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use support::guest::Guest;
use support::{Outcome, Scratch, binary, project_file};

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

/// Runs lines as a careful CI script would.
fn script(scratch: &Scratch, lines: &str) -> Outcome {
    let path = format!("{}:{}", binary("").display(), std::env::var("PATH").unwrap());
    support::run(scratch.command("bash", &["-euo", "pipefail", "-c", lines]).env("PATH", &path))
}

fn run(scratch: &Scratch, lines: &str) {
    script(scratch, lines).success();
}

#[test]
fn no_recipe_hides_a_failure_from_the_shell() {
    for page in ["README.md", "docs/guide.md", "docs/reports.md", "docs/exports.md"] {
        for line in fs::read_to_string(project_file(page)).unwrap().lines() {
            // `set -e` overlooks a failure before `&&`, and the next line then reads an earlier trace.
            let is_command = line.starts_with("ptrec ") || line.starts_with("raw2trace ");
            assert!(!(is_command && line.contains(" && ")), "{page}: {line}");
        }
    }
}

#[test]
fn the_recipes_for_gates_stop_when_the_program_is_broken() {
    let scratch = Scratch::new();
    symlink(project_file("examples"), scratch.path("examples")).unwrap();
    let guide = blocks("docs/guide.md");
    let is_gate = |block: &&String| block.contains("--max ") || block.contains("--max-increase ");
    let gates: Vec<&String> = guide.iter().filter(is_gate).collect();
    assert_eq!(gates.len(), 2);
    run(&scratch, &guide[0]);
    run(&scratch, guide.iter().find(|block| block.contains("> baseline.json")).unwrap());
    for gate in gates {
        run(&scratch, gate);
        for (broken, status) in [("-- ./missing", 127), ("-- ./service crash", 139)] {
            script(&scratch, &gate.replace("-- ./service", broken)).exits_with(status);
        }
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
                // Linux 7.3 cannot write perf's rings to the shared folder directly. Reading the kernel's symbols and
                // BPF programs would take perf most of a minute under emulation, and user code needs neither.
                let quicker = line.replace("perf record", "perf record --no-bpf-event -o /dev/shm/perf.data");
                let [recorded] = guest.shell([&format!(
                    "mount --bind /dev/null /proc/kallsyms && HOME=$PWD {quicker} && cp /dev/shm/perf.data ."
                )]);
                recorded.success();
            } else {
                run(&guest, line);
            }
        }
    }
}

/// The anchors that GitHub makes of a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let anchor = |heading: &str| {
        let kept = heading.trim().chars().filter(|c| c.is_alphanumeric() || " -_".contains(*c));
        kept.collect::<String>().to_lowercase().replace(' ', "-")
    };
    let text = fs::read_to_string(page).unwrap();
    text.lines().filter(|line| line.starts_with('#')).map(|it| anchor(it.trim_start_matches('#'))).collect()
}

#[test]
fn links_lead_to_files_and_their_headings() {
    let pages = fs::read_dir(project_file("docs")).unwrap().map(|entry| entry.unwrap().path());
    for page in pages.chain([project_file("README.md")]).filter(|it| it.extension() == Some("md".as_ref())) {
        for rest in fs::read_to_string(&page).unwrap().split("](").skip(1) {
            let link = rest.split(')').next().unwrap();
            if link.contains("://") {
                continue;
            }
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let is_there =
                target.exists() && (anchor.is_empty() || anchors(&target).contains(&anchor.into()));
            assert!(is_there, "{} links to {link}", page.display());
        }
    }
}
