//! Uses the crate as an outside program would.
//!
//! `released` names everything that version 0.1.0 made public, with its type, so that a break fails to compile.
//! Never adapt that module to a change.

use std::time::Duration;

use ptrec_analyzers::{Analyzer, Needs, Selection, Selectors, Stretch, ThreadContext};
use ptrec_trace::Trace;

/// A run with threads, forks, signals and source lines.
fn family() -> Trace {
    Trace::open(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/kept/family/trace.itr")).unwrap()
}

mod released {
    use std::fmt::Debug;
    use std::hash::Hash;
    use std::ops::Range;
    use std::process::ExitCode;

    use anyhow::Result;
    use clap::Parser;
    use ptrec_analyzers::{
        Analyzer, Command, Counts, Function, FunctionId, Functions, Needs, Place, Retired, Selection,
        Selectors, StackChange, Stretch, opcode,
    };
    use ptrec_trace::{
        Address, BlockCount, Encoding, Executed, Instruction, InstructionId, MachineId, Marker, Segment,
        Thread, Time, Trace,
    };

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        selectors: Selectors,
    }

    /// These two must stay distinct types, or such a pair of implementations would conflict.
    struct Number(u64);

    impl From<Retired<'_>> for Number {
        fn from(retired: Retired) -> Self {
            Self(retired.number)
        }
    }

    impl From<Executed<'_>> for Number {
        fn from(executed: Executed) -> Self {
            Self(executed.number)
        }
    }

    /// Implements every method.
    #[derive(Default)]
    struct Everything {
        instructions: u64,
        markers: u64,
        depth: usize,
    }

    impl Analyzer for Everything {
        fn instructions(&mut self, stretch: &Stretch<'_>, place: &Place<'_>) -> Result<()> {
            let numbers: Range<u64> = stretch.numbers();
            for (retired, expected) in stretch.instructions().zip(numbers) {
                let Retired { number, id, instruction, taken, next, .. } = retired;
                let _: (u64, InstructionId, &Instruction, bool, Option<Address>) =
                    (number, id, instruction, taken, next);
                assert_eq!(Number::from(retired).0, expected);
                self.instructions += 1;
            }
            let stack: Vec<FunctionId> = place.stack();
            assert!(stack.len() <= self.depth);
            Ok(())
        }

        fn marker(&mut self, _: &Marker, place: &Place) -> Result<()> {
            let Place { thread, time, name, cpu, machine, .. } = place;
            let _: (&&Thread, &Time, &String, &Option<u32>, &MachineId) = (thread, time, name, cpu, machine);
            let _: (Option<Segment>, bool) = (place.segments().next_back(), place.is_crossing());
            self.markers += 1;
            Ok(())
        }

        fn unselected_marker(&mut self, _: &Marker) {}

        fn stack_changed(&mut self, change: StackChange, _: u64) -> Result<()> {
            match change {
                StackChange::Call(_) | StackChange::Resume(_) => self.depth += 1,
                StackChange::Return(_) | StackChange::Suspend(_) => self.depth -= 1,
                _ => {}
            }
            Ok(())
        }

        fn wants_chunk(&self, mut counts_of_group: impl Iterator<Item = BlockCount>) -> bool {
            counts_of_group.any(|count| count.executed > 0)
        }
    }

    #[test]
    fn the_types_keep_their_traits() {
        fn is_shared<T: Send + Sync>() {}
        fn is_value<T: Copy + Debug + Eq + Send + Sync>() {}
        fn is_key<T: Ord + Hash>() {}
        fn is_record<T: Clone + Debug + Send + Sync>() {}
        fn is_copy<T: Copy + Send + Sync>() {}
        is_shared::<(Selection, Functions, Counts, Place)>();
        is_value::<(FunctionId, Needs, StackChange)>();
        is_key::<FunctionId>();
        is_record::<(Selectors, Function, Retired)>();
        is_copy::<(Stretch, Retired)>();
        const _: fn(FunctionId) -> usize = FunctionId::index;
        let _: fn(&Encoding) -> String = opcode;
        let _: fn() -> ExitCode = ptrec_analyzers::main;
        let _: fn(&Command) -> Result<bool> = ptrec_analyzers::run;
        assert!(Command::try_parse_from(["ptreport", "summary", "out"]).is_ok());
    }

    #[test]
    fn counts_and_names_are_read() {
        let trace = super::family();
        let selectors = Flags::parse_from(["test", "--function", "sum_of_squares"]).selectors;
        let selection: Selection<'_> = Selection::new(&trace, &selectors).unwrap();
        let _: &Trace = selection.trace();
        let functions: &Functions<'_> = selection.functions().unwrap();
        let counts: Counts = selection.counts().unwrap();
        let mut total = 0;
        for (instruction, count) in counts.executed() {
            let function: &Function = functions.get(functions.of(instruction));
            let Function { id, name, module, is_kernel, machine, .. } = function;
            let _: (&FunctionId, &String, &String, &bool, &MachineId) =
                (id, name, module, is_kernel, machine);
            // The function has two symbols, and the shorter is shown.
            assert_eq!(functions.all()[id.index()].name, "another_name");
            assert!(selection.has_function(*id));
            assert!(functions.symbol(trace.instruction(instruction)).starts_with(name));
            let line: Option<String> = functions.source_line(trace.instruction(instruction));
            assert!(line.is_some());
            assert!(counts.taken(instruction) <= count);
            total += count;
        }
        assert!(total > 0);
        assert_eq!(counts.total(), total);
    }

    #[test]
    fn every_kind_of_walk_sees_the_whole_trace() {
        let trace = super::family();
        let selection = Selection::new(&trace, &Selectors::default()).unwrap();
        let total = selection.counts().unwrap().total();
        for needs in [Needs::Markers, Needs::Chunks, Needs::Threads, Needs::Stack] {
            let mut in_parallel = 0;
            let finish = |part: Everything| {
                in_parallel += part.instructions;
                Ok(())
            };
            selection.analyze::<Everything>(needs, |_: &Thread| Ok(Everything::default()), finish).unwrap();
            let mut in_turn = Everything::default();
            for thread in selection.threads() {
                selection.walk(thread, needs, &mut in_turn).unwrap();
            }
            let expected = if needs == Needs::Markers { 0 } else { total };
            assert_eq!((in_parallel, in_turn.instructions, in_turn.depth), (expected, expected, 0));
            assert!(in_turn.markers > 0);
        }
    }
}

#[test]
fn selectors_built_in_code_narrow_a_trace() {
    let trace = family();
    let total = |selectors: Selectors| Selection::new(&trace, &selectors).unwrap().counts().unwrap().total();
    let first = &trace.threads()[0];
    let of_first = || Selectors::default().tid(first.tid);
    assert_eq!(total(of_first().skip(3).limit(10)), 10);
    assert_eq!(total(of_first().time(Duration::ZERO..Duration::MAX)), first.instructions);
    assert!(Selection::new(&trace, &Selectors::default().function("no_such_function")).is_err());
}

#[test]
fn an_empty_selection_says_why_in_its_notes() {
    let trace = family();
    let selection = Selection::new(&trace, &Selectors::default().skip(u64::MAX)).unwrap();
    assert!(selection.notes()[0].starts_with("the selection is empty"));
}

#[test]
fn a_stretch_knows_its_function_in_a_walk_with_a_stack() {
    struct Checker<'a, 't>(&'a Selection<'t>, Needs);

    impl Analyzer for Checker<'_, '_> {
        fn instructions(&mut self, stretch: &Stretch, _: &ThreadContext) -> anyhow::Result<()> {
            for retired in stretch.instructions() {
                let holder = self.0.functions()?.containing(retired.id).id;
                assert_eq!(stretch.function(), (self.1 == Needs::Stack).then_some(holder));
            }
            Ok(())
        }
    }

    let trace = family();
    let selection = Selection::new(&trace, &Selectors::default()).unwrap();
    for needs in [Needs::Threads, Needs::Stack] {
        selection.walk(&trace.threads()[0], needs, &mut Checker(&selection, needs)).unwrap();
    }
}
