//! The page in a real browser, and names that must stay text.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Scratch, project_file, skip};

const MARKUP: &str = "</script><img src=x onerror=\"document.title='run'\"><!--";

fn with_odd_names() -> Scratch {
    let scratch = Scratch::new();
    let program = scratch.compile("reports/names.c", &[]);
    let renamed =
        [format!("markup={MARKUP}"), "formula=+SUM(1,2)".to_owned(), "escape=\x1b[2Jcleared".to_owned()];
    for names in &renamed {
        scratch.run("objcopy", &["--redefine-sym", names, &program]).success();
    }
    scratch.trace("out", &["--engine", "soft"], &[&program]).success();
    scratch
}

#[test]
fn the_page_zooms_searches_and_sorts() {
    let scratch = with_odd_names();
    let is_installed =
        |name: &&str| scratch.command(name, &["--version"]).output().is_ok_and(|it| it.status.success());
    let Some(browser) = ["chromium", "chromium-browser", "google-chrome"].into_iter().find(is_installed)
    else {
        return skip::not_installed("Chromium");
    };
    scratch.ptreport(&["html", "-o", "page.html", "out"]).success();
    let page = fs::read_to_string(scratch.path("page.html")).unwrap();
    let driver = fs::read_to_string(project_file("tests/reports/drive_page.js")).unwrap();
    scratch.write("driven.html", page.replace("</body>", &format!("<script>{driver}</script></body>")));

    let mut arguments = vec![
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--user-data-dir=browser",
        "--dump-dom",
        "driven.html",
    ];
    // SAFETY: `geteuid` has no preconditions.
    if unsafe { libc::geteuid() } == 0 {
        arguments.push("--no-sandbox");
    }
    let document = scratch.run(browser, &arguments).success().text();
    let encoded =
        document.split_once("<output id=\"observed\">").expect("the driver ran").1.split('<').next().unwrap();
    let bytes: Vec<u8> = serde_json::from_str(encoded).unwrap();
    let observed: Value = serde_json::from_slice(&bytes).unwrap();

    assert_eq!(observed["busiest"], MARKUP);
    assert_eq!(observed["framesNamedLikeMarkup"], 1);
    assert_eq!([&observed["images"], &observed["requests"]], [0, 0]);
    assert!(observed["title"].as_str().unwrap().starts_with("ptrec: "));
    let share = |key: &str| observed[key].as_f64().unwrap();
    assert!((0.4..0.5).contains(&share("widthBefore")) && share("widthZoomed") > 0.99, "{observed}");
    assert_eq!(observed["widthReset"], observed["widthBefore"]);
    assert_eq!(observed["matches"], json!(["+SUM(1,2)"]));
    assert!(observed["matchSummary"].as_str().unwrap().starts_with("3"), "{observed}");
    let calls = |key: &str| -> Vec<u64> { serde_json::from_value(observed[key].clone()).unwrap() };
    assert!(calls("mostCalls").is_sorted_by(|a, b| a >= b) && calls("fewestCalls").is_sorted());
    assert!(calls("mostCalls")[0] > 10 && calls("fewestCalls")[0] <= 1, "{observed}");
}
