//! The sections "Code", "A chunk's runs" and "Symbols" of `docs/trace-format.md`.

use std::collections::HashMap;
use std::ops::Range;

use super::values::Values;

#[derive(Clone, Copy, PartialEq)]
pub enum Flow {
    Next,
    Conditional,
    Unconditional,
}

pub struct Instruction {
    pub address: u64,
    pub bytes: Vec<u8>,
    pub flow: Flow,
    pub module: usize,
    pub encoding: usize,
}

pub struct Code {
    pub instructions: Vec<Instruction>,
    pub blocks: Vec<Range<usize>>,
}

/// A code of 0 stands for the first number that is still unused, and any other for the number before it.
fn new_or_known(code: u64, unused: &mut usize) -> usize {
    if code > 0 {
        return code as usize - 1;
    }
    *unused += 1;
    *unused - 1
}

impl Code {
    pub fn read(values: &mut Values) -> Self {
        let shapes = values.list(|values| {
            let (length, _mode) = (values.u8(), values.choice(&[16, 32, 64]));
            let flow = match values.uint() {
                0 => Flow::Next,
                1 => Flow::Conditional,
                _ => Flow::Unconditional,
            };
            let _unknown = values.bool();
            (usize::from(length), flow)
        });
        let mut bytes = values.list(Values::u8).into_iter();
        let encodings: Vec<(Vec<u8>, Flow)> =
            shapes.into_iter().map(|(length, flow)| (bytes.by_ref().take(length).collect(), flow)).collect();
        let _displacements = values.list(Values::int);
        let strands = values.list(|values| (values.uint() as usize, values.int(), values.uint() as usize));
        let mut codes = values.list(Values::uint).into_iter();

        let (mut instructions, mut address, mut unused) = (Vec::new(), 0u64, 0);
        for (module, distance, count) in strands {
            address = address.wrapping_add_signed(distance);
            for code in codes.by_ref().take(count) {
                let encoding = new_or_known(code, &mut unused);
                let (bytes, flow) = &encodings[encoding];
                instructions.push(Instruction {
                    address,
                    bytes: bytes.clone(),
                    flow: *flow,
                    module,
                    encoding,
                });
                address += bytes.len() as u64;
            }
        }
        let (mut blocks, mut end) = (Vec::new(), 0usize);
        for (distance, length) in values.list(Values::int).into_iter().zip(values.list(Values::uint)) {
            let start = end.checked_add_signed(distance as isize).unwrap();
            end = start + length as usize;
            blocks.push(start..end);
        }
        Self { instructions, blocks }
    }
}

/// One execution of a run.
pub struct Pass {
    /// Each block's id, and whether it ended in a taken branch.
    pub edges: Vec<(usize, bool)>,
    pub times: u64,
    pub exit: Exit,
}

pub enum Exit {
    ToNextPass,
    To(u64),
    Unknown,
}

pub fn passes(values: &mut Values) -> Vec<Pass> {
    let (lengths, steps) = (values.list(Values::uint), values.list(Values::uint));
    let mut sum = 0;
    let blocks = values.list(|values| {
        sum += values.int();
        sum as usize
    });
    let mut additions = values.list(Values::uint).into_iter();
    let exits = values.list(|values| (values.uint() as usize, values.optional(Values::uint)));
    let repeats = values.list(|values| (values.uint() as usize, values.uint()));

    let (mut edges, mut follower, mut unused) = (Vec::<(usize, bool)>::new(), HashMap::new(), 0);
    for step in steps {
        let edge = edges.last().copied();
        let index = match step / 2 {
            0 => follower[&edge],
            code => new_or_known(code - 1, &mut unused),
        };
        follower.insert(edge, index);
        edges.push((index, step % 2 == 1));
    }
    let mut edges = edges.into_iter().map(|(index, taken)| (blocks[index], taken));
    let runs: Vec<Vec<_>> =
        lengths.iter().map(|&length| edges.by_ref().take(length as usize).collect()).collect();

    let (mut passes, mut lists) = (Vec::<Pass>::new(), HashMap::<_, Vec<usize>>::new());
    let (mut unused, mut choice) = (0, 0);
    for &selector in values.rest() {
        choice += usize::from(selector);
        if selector == 255 {
            continue;
        }
        let list = lists.entry(passes.last().map(|pass| *pass.edges.last().unwrap())).or_default();
        if choice == list.len() {
            list.push(new_or_known(additions.next().unwrap(), &mut unused));
        }
        passes.push(Pass { edges: runs[list[choice]].clone(), times: 1, exit: Exit::ToNextPass });
        choice = 0;
    }
    let mut next = 0;
    for (skip, address) in exits {
        passes[next + skip].exit = address.map_or(Exit::Unknown, Exit::To);
        next += skip + 1;
    }
    next = 0;
    for (skip, times) in repeats {
        passes[next + skip].times = times;
        next += skip + 1;
    }
    passes
}

pub struct Symbols {
    /// Each one's offset, size and link address.
    segments: Vec<[u64; 3]>,
    /// Each one's start, size and name.
    functions: Vec<(u64, u64, String)>,
}

impl Symbols {
    pub fn read(values: &mut Values) -> Self {
        let _build_id = values.list(Values::u8);
        let _debug_link = values.optional(|values| (values.text(), values.uint()));
        let _entry = values.uint();
        let segments = values.list(|values| [(); 3].map(|()| values.uint()));
        let functions = values.list(|values| {
            let function = (values.uint(), values.uint(), values.text());
            let _is_stub = values.bool();
            function
        });
        Self { segments, functions }
    }

    /// The function at an offset in a module, and the distance from its start. Outside functions, the module's file.
    pub fn name(&self, file: &str, offset: u64) -> String {
        let segment = self.segments.iter().find(|[start, size, _]| offset.wrapping_sub(*start) < *size);
        let address = segment.map_or(offset, |[start, _, address]| address + (offset - start));
        match self.functions.iter().find(|(start, size, _)| address.wrapping_sub(*start) < *size) {
            Some((start, _, name)) if address == *start => name.clone(),
            Some((start, _, name)) => format!("{name}+{:#x}", address - start),
            None => format!("{file}+{address:#x}"),
        }
    }
}
