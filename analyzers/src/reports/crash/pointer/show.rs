//! A bad pointer's origins, as text and as JSON.

use anyhow::Result;
use ptrec_cli::{counted, grouped};
use ptrec_trace::{FatalSignal, InstructionId, Time, Trace};
use serde_json::{Value, json};

use super::data_flow::Role;
use super::last_write::LastWrite;
use super::origin::{Origin, PointerKind, Source, Way};
use super::stacks::Stacks;
use super::writes::PastWrite;
use crate::analysis::marker_text::unretired_text;
use crate::analysis::memory::{CallSite, ThreadPoint};
use crate::code::{Disassembler, Syntax};
use crate::linux::lossy_text;
use crate::output::{Report, duration};
use crate::reports::crash::recursion;
use crate::time::Timeline;
use crate::{Functions, Selection};

pub struct Explanation {
    pub kind: PointerKind,
    pub origins: Vec<Explained>,
    /// Whether further values went into the address.
    pub has_more: bool,
    /// The syscall that unmapped the faulting address.
    pub unmapping: Option<PastWrite>,
}

pub struct Explained {
    pub origin: Origin,
    /// These two are for a load: the variable that it read, and who wrote there.
    pub variable: Option<String>,
    pub last_write: Option<LastWrite>,
}

pub fn add_to(
    report: &mut Report,
    selection: &Selection,
    death: ThreadPoint,
    signal: &FatalSignal,
    explanation: &Explanation,
) -> Result<()> {
    let Explanation { kind, origins, has_more, unmapping } = explanation;
    let writes = origins.iter().flat_map(|it| &it.last_write).flat_map(|it| &it.writes).chain(unmapping);
    let beginnings = origins.iter().filter_map(|it| beginning(&it.origin, death));
    let trace = selection.trace();
    let mut writer = Writer {
        trace,
        functions: selection.functions()?,
        death,
        signal,
        time_of_death: Timeline::time_of(trace, death.thread, death.number)?,
        stacks: Stacks::at(selection, writes.map(|write| write.point).chain(beginnings))?,
        disassembler: Disassembler::new(Syntax::Intel),
        lines: &mut report.footing,
    };
    let (kind, noun) = match kind {
        PointerKind::Data => ("data", "pointer"),
        PointerKind::BranchTarget => ("branch-target", "branch target"),
        PointerKind::ReturnAddress => ("return-address", "return address"),
    };
    let is_ambiguous = origins.len() > 1 || *has_more;
    if is_ambiguous {
        let count =
            if *has_more { format!("more than these {}", origins.len()) } else { origins.len().to_string() };
        writer.paragraph(format!(
            "The bad address comes from {count} values. A trace holds no values, so it cannot say which is to blame"
        ));
    }
    let mut shown = Vec::new();
    for (explained, index) in origins.iter().zip(1..) {
        let subject = match explained.origin.way.role {
            _ if !is_ambiguous => format!("The bad {noun}"),
            Role::Pointer => format!("Value {index}"),
            Role::Offset => format!("Value {index}, an offset or index,"),
        };
        shown.push(writer.origin(&subject, explained)?);
    }
    let unmapped_by =
        unmapping.as_ref().map(|it| writer.write("The faulting address was unmapped", it)).transpose()?;
    let json = json!({"kind": kind, "ambiguous": is_ambiguous, "origins": shown, "unmapped_by": unmapped_by});
    report.fields.insert("bad_pointer".to_owned(), json);
    Ok(())
}

/// The instruction that made a value, where no write to memory tells more.
fn beginning(origin: &Origin, death: ThreadPoint) -> Option<ThreadPoint> {
    let step =
        origin.way.steps.last().filter(|_| matches!(origin.source, Source::Constant | Source::Syscall(_)))?;
    Some(ThreadPoint { number: step.number, ..death })
}

/// Each method adds lines of text, and returns the same as JSON.
struct Writer<'a> {
    trace: &'a Trace,
    functions: &'a Functions<'a>,
    death: ThreadPoint,
    signal: &'a FatalSignal,
    time_of_death: Time,
    stacks: Stacks,
    disassembler: Disassembler,
    lines: &'a mut Vec<String>,
}

impl Writer<'_> {
    fn paragraph(&mut self, line: String) {
        self.lines.extend([String::new(), line]);
    }

    fn origin(&mut self, subject: &str, explained: &Explained) -> Result<Value> {
        let Explained { origin, variable, last_write } = explained;
        let (mut json, predicate) = match &origin.source {
            Source::Load(load) => {
                let (address, size) = (load.bytes.start, load.bytes.end.0 - load.bytes.start.0);
                let name = variable.as_ref().map_or(String::new(), |name| format!(" ({name})"));
                (
                    json!({"kind": "load", "address": address.to_string(), "size": size, "variable": variable}),
                    format!("was loaded from {address}+{size}{name}"),
                )
            }
            Source::Constant => {
                (json!({"kind": "constant"}), "began as a constant or a fixed address".to_owned())
            }
            Source::Syscall(call) => (json!({"kind": "syscall"}), format!("came from a syscall: {call}")),
            Source::StackPointer => {
                (json!({"kind": "stack-pointer"}), "came from the stack pointer".to_owned())
            }
            Source::Unknown(why) => {
                (json!({"kind": "unknown"}), format!("cannot be followed further: {why}"))
            }
        };
        self.paragraph(format!("{subject} {predicate}"));
        json["text"] = predicate.into();
        json["is_offset"] = (origin.way.role == Role::Offset).into();
        json["steps"] = self.steps(&origin.way);
        json["steps_left_out"] = origin.way.lacks_steps.into();
        if let Some(point) = beginning(origin, self.death) {
            self.paragraph("The stack where it was set".to_owned());
            self.stack(point, &mut json);
        }
        let Some(LastWrite { writes, doubts }) = last_write else { return Ok(json) };
        let title = if doubts.is_empty() {
            "The last write before that load was"
        } else {
            "The last known write before that load was"
        };
        json["last_write"] = writes.first().map(|write| self.write(title, write)).transpose()?.into();
        if writes.is_empty() {
            self.paragraph("The trace has no write there".to_owned());
        }
        if writes.is_empty() && doubts.is_empty() {
            let unchanged = "So the bytes are as they were when the recording began, unless the kernel or another process wrote them";
            self.lines.push(unchanged.to_owned());
        }
        self.lines.extend(doubts.iter().map(|doubt| format!("Uncertain: {doubt}")));
        let others = writes.iter().skip(1).map(|write| self.write("The last may also have been", write));
        json["other_writes"] = others.collect::<Result<_>>()?;
        json["doubts"] = doubts.as_slice().into();
        Ok(json)
    }

    /// In the order in which they ran.
    fn steps(&mut self, way: &Way) -> Value {
        let mut steps = Vec::new();
        for step in way.steps.iter().rev() {
            let mut json = self.instruction(step.instruction, step.number);
            if let Some(line) = self.lines.last_mut().filter(|_| step.times > 1) {
                *line += &format!("  ({} times)", grouped(step.times));
            }
            json["times"] = step.times.into();
            steps.push(json);
        }
        if way.lacks_steps {
            self.lines.push("  Steps in the middle are left out".to_owned());
        }
        if way.saves > 0 {
            self.lines.push(format!("  Calls saved and restored it {}", counted(way.saves, "time")));
        }
        steps.into()
    }

    /// `id` is `None` for the faulting instruction.
    fn instruction(&mut self, id: Option<InstructionId>, number: u64) -> Value {
        let Some(id) = id else {
            let text = unretired_text(self.signal).unwrap_or_default();
            self.lines.push(format!("{number:>12}  {text:40}  (the faulting instruction)"));
            return json!({"n": number, "ip": self.signal.registers.rip.to_string(), "instruction": text});
        };
        let instruction = self.trace.instruction(id);
        let bytes = self.trace.encoding(instruction.encoding).bytes();
        let text = self.disassembler.text(bytes, instruction.mode, instruction.address);
        let (symbol, source) = (self.functions.symbol(instruction), self.functions.source_line(instruction));
        let line = format!("{number:>12}  {text:40}  {symbol}  {}", source.as_deref().unwrap_or_default());
        self.lines.push(line.trim_end().to_owned());
        json!({
            "n": number, "ip": instruction.address.to_string(), "instruction": text,
            "function": self.functions.containing(id).name, "source": source,
        })
    }

    fn write(&mut self, title: &str, write: &PastWrite) -> Result<Value> {
        let PastWrite { point, bytes, syscall, .. } = write;
        let thread = &self.trace.threads()[point.thread.index()];
        let instructions =
            (point.thread == self.death.thread).then(|| self.death.number.saturating_sub(point.number));
        // A syscall may have waited for long, and writes at its end.
        let time = match syscall {
            Some(call) => call.times.end,
            None => Timeline::time_of(self.trace, point.thread, point.number)?,
        };
        let nanoseconds = self.time_of_death.0.checked_sub(time.0).filter(|_| time.0 > 0);
        let when = match (instructions.map(|it| counted(it, "instruction")), nanoseconds.map(duration)) {
            (Some(count), Some(time)) => format!("{count} (about {time}) before the crash"),
            (Some(count), None) => format!("{count} before the crash"),
            (None, Some(time)) => format!("about {time} before the crash"),
            (None, None) => "near the time of the crash".to_owned(),
        };
        let who = match instructions {
            Some(_) => "this thread".to_owned(),
            None if thread.pid == self.trace.threads()[self.death.thread.index()].pid => {
                format!("thread {} ({})", thread.tid, lossy_text(&thread.name))
            }
            None => format!("thread {} of process {}, before the fork", thread.tid, thread.pid),
        };
        let size = bytes.end.0 - bytes.start.0;
        let by = syscall.as_ref().map_or(String::new(), |call| format!(", by {}", call.text()));
        self.paragraph(format!("{title} {when}, in {who}: {} at {}{by}", counted(size, "byte"), bytes.start));
        let mut json = match write.instruction {
            Some(id) => self.instruction(Some(id), point.number),
            None => json!({"n": point.number}),
        };
        for (key, value) in [
            ("pid", json!(thread.pid.0)),
            ("tid", json!(thread.tid.0)),
            ("address", json!(bytes.start.to_string())),
            ("size", json!(size)),
            ("inexact", json!(write.inexact)),
            ("syscall", json!(syscall.as_ref().map(|call| call.name))),
            ("instructions_before", json!(instructions)),
            ("nanoseconds_before", json!(nanoseconds)),
        ] {
            json[key] = value;
        }
        self.stack(*point, &mut json);
        Ok(json)
    }

    fn stack(&mut self, point: ThreadPoint, json: &mut Value) {
        let stack = self.stacks.get(point);
        let texts: Vec<String> = stack.iter().map(CallSite::text).collect();
        self.lines.extend(recursion::fold(&texts, |text| text).iter().map(|text| format!("{:14}{text}", "")));
        CallSite::add_to(stack, json);
    }
}
