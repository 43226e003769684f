//! Reading an archive of `ptrec --self-test`, and decoding its packets again. Its programs are never run.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use ptrec_trace::{Entry, MarkerKind, Trace};
use serde_json::Value;

use crate::support::Scratch;

pub struct Archive {
    pub manifest: Value,
    pub files: BTreeMap<String, Vec<u8>>,
}

impl Archive {
    pub fn open(path: &Path) -> Self {
        let mut zip = zip::ZipArchive::new(File::open(path).unwrap()).unwrap();
        let mut files = BTreeMap::new();
        for index in 0..zip.len() {
            let (mut file, mut content) = (zip.by_index(index).unwrap(), Vec::new());
            file.read_to_end(&mut content).unwrap();
            files.insert(file.name().to_owned(), content);
        }
        let manifest: Value = serde_json::from_slice(&files["self-test.json"]).unwrap();
        assert_eq!(manifest["format"], 1, "the format of {}", path.display());
        Self { manifest, files }
    }

    pub fn runs(&self) -> &[Value] {
        self.manifest["runs"].as_array().unwrap()
    }

    /// Each test's name and verdict.
    pub fn verdicts(&self) -> BTreeMap<&str, &str> {
        let tests = self.manifest["tests"].as_array().unwrap().iter();
        tests.map(|test| (test["name"].as_str().unwrap(), test["verdict"].as_str().unwrap())).collect()
    }

    fn file(&self, name: &Value) -> &[u8] {
        &self.files[name.as_str().unwrap()]
    }

    /// All packets must decode, and libipt must agree. Where the archive has what `step` saw, the trace must equal that,
    /// apart from marked gaps.
    pub fn replay(&self) {
        assert!(!self.runs().is_empty(), "the archive has no packets");
        for run in self.runs() {
            println!("replaying {}", run["name"]);
            let files = run["packets"].as_array().unwrap();
            let stretches: Vec<_> = files.iter().flat_map(|file| self.decode(run, file)).collect();
            assert!(stretches.iter().any(|stretch| !stretch.is_empty()), "no instruction was decoded");
            if run["expected"].is_null() {
                continue;
            }
            let lines = str::from_utf8(self.file(&run["expected"])).unwrap().lines();
            let expected: Vec<u64> = lines.map(|line| u64::from_str_radix(line, 16).unwrap()).collect();
            match stretches.as_slice() {
                [only] if run["whole"] == true => crate::support::assert_same_addresses(only, &expected),
                _ => assert_in_order(&stretches, &expected),
            }
        }
    }

    /// The addresses that a file of packets gives, cut at the gaps.
    fn decode(&self, run: &Value, packets: &Value) -> Vec<Vec<u64>> {
        let scratch = Scratch::new();
        scratch.write("program", self.file(&run["program"]));
        scratch.write("packets", self.file(packets));
        let mut command = scratch
            .command(crate::support::binary("raw2trace"), &["--pt=packets", "--elf=program", "-o", "trace"]);
        command.args(self.manifest["cpu_model"].as_str().map(|model| format!("--cpu-model={model}")));
        let converted = crate::support::run(command.args(cfg!(feature = "libipt").then_some("--verify")));
        // A ring may have filled up, or the sample may end, just after a PSB.
        if converted.stderr.contains("holds no Intel PT packets that describe instructions") {
            return Vec::new();
        }
        converted.success();
        scratch.ptreport(&["check", "trace"]).success();
        let (trace, mut stretches) = (Trace::open(scratch.path("trace")).unwrap(), vec![Vec::new()]);
        for chunk in trace.chunks() {
            for entry in trace.read(chunk).unwrap().entries() {
                match entry {
                    Entry::Instruction(it) => stretches.last_mut().unwrap().push(it.instruction.address.0),
                    Entry::Marker(marker) if matches!(marker.kind, MarkerKind::Gap(_)) => {
                        stretches.push(Vec::new())
                    }
                    Entry::Marker(_) => {}
                }
            }
        }
        stretches
    }
}

fn assert_in_order(stretches: &[Vec<u64>], mut expected: &[u64]) {
    for (index, stretch) in stretches.iter().enumerate().filter(|(_, stretch)| !stretch.is_empty()) {
        let start = expected.windows(stretch.len()).position(|window| window == stretch);
        let start = start.unwrap_or_else(|| panic!("stretch {index} is not in what remains of step's trace"));
        expected = &expected[start + stretch.len()..];
    }
}
