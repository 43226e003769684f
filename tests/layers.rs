//! `scripts/check_layers.py`, with which `make lint` refuses modules that depend on each other in a circle.

mod support;

use std::fs;

use support::{Outcome, Scratch, project_file};

fn check(files: &[(&str, &str)]) -> Outcome {
    let scratch = Scratch::new();
    for (name, source) in files {
        fs::create_dir_all(scratch.path(name).parent().unwrap()).unwrap();
        scratch.write(name, source);
    }
    scratch.run("python3", &[project_file("scripts/check_layers.py").to_str().unwrap(), "lib.rs"])
}

/// Checks a crate in which `upper` uses `lower`, and `lower::inner` has this source.
fn with_inner(source: &str) -> Outcome {
    check(&[
        ("lib.rs", "mod lower; mod upper; pub use upper::Top; fn helper() { upper::run() }"),
        ("upper.rs", "use crate::lower::Base; pub struct Top;"),
        ("lower/mod.rs", "mod inner; pub struct Base;"),
        ("lower/inner.rs", source),
    ])
}

#[test]
fn a_circle_is_found_however_it_is_written() {
    for source in [
        "use crate::upper::Top;",
        "use crate::{lower::Base, upper::{self, Top as Other}};",
        "use super::super::upper::*;",
        "fn f() { crate::upper::run() }",
        "use crate::Top;",
        "mod inline { use super::super::super::Top; }",
        "use crate::helper;",
        "#[cfg(test)] mod tests { fn f() { '}'; } } use crate::Top;",
    ] {
        let said = with_inner(source).exits_with(1).text();
        assert!(said.contains("lower/inner.rs uses") && said.contains("upper.rs uses"), "{source}: {said}");
    }
}

#[test]
fn comments_strings_and_unit_tests_make_no_circle() {
    for source in [
        "use super::Base; use std::upper::Top;",
        "use log::log; fn f() { log::log!() } mod inline { use super::super::Base; }",
        "/// See [`crate::Top`].\nconst A: &str = \"crate::upper::Top\";",
        "#[cfg(test)] mod tests { use crate::upper::Top; }",
    ] {
        with_inner(source).success();
    }
}

#[test]
fn folders_inside_a_module_must_depend_one_way_too() {
    let files = [
        ("lib.rs", "mod engines;"),
        ("engines/mod.rs", "mod a; mod b;"),
        ("engines/a/mod.rs", "mod x; use super::b::B;"),
        ("engines/a/x.rs", ""),
        ("engines/b/mod.rs", "mod y;"),
        ("engines/b/y.rs", "use crate::engines::a::A;"),
    ];
    assert!(check(&files).exits_with(1).text().contains("engines/b/y.rs uses engines/a/mod.rs"));
}
