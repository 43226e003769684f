//! A line of a function, as the key of a row.

use ptrec_trace::{InstructionId, Trace};

use crate::{FunctionId, Functions};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct SourcePlace<'a> {
    pub function: FunctionId,
    /// The file and the line. Inlined code has those where it was written.
    pub line: Option<(&'a str, u32)>,
}

impl<'a> SourcePlace<'a> {
    pub fn without_line(function: FunctionId) -> Self {
        Self { function, line: None }
    }

    pub fn of(trace: &Trace, functions: &'a Functions, id: InstructionId) -> Self {
        let (image, address) = functions.image_at(trace.instruction(id));
        let source = image.source();
        let position = source.line_at(address).map(|line| line.position);
        Self {
            function: functions.of(id),
            line: position.map(|it| (&*source.files[it.file as usize], it.line)),
        }
    }
}
