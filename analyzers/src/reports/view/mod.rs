//! The listing.

mod fields;
pub mod markers;

use std::io::Write;
use std::sync::OnceLock;

use anyhow::Result;
use clap::Args;
use ptrec_cli::printable;
use ptrec_trace::{Address, Flow, Marker, MarkerKind, ModuleId, ThreadId, Time};
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use crate::code::{Disassembler, Syntax};
use crate::output::{Format, Report, begin_records, write_record};
use crate::time::origin;
use crate::walk::{Order, Sink};
use crate::{Analyzer, Functions, Needs, Place, Retired, Selection, Stretch};
use fields::{Field, Layout};

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// Print only taken branches, as `from => to`
    #[arg(long)]
    branches: bool,
    /// The columns, in order [default: tid,n,ip,symbol,asm,branch,marker]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = Field::parse, long_help = Field::help())]
    fields: Vec<Field>,
    /// The order of the threads' lines
    #[arg(long, value_enum, default_value_t = Order::Thread, ignore_case = true)]
    order: Order,
    /// The assembly syntax
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    syntax: Syntax,
}

pub fn print(selection: &Selection, options: &Options, format: Format) -> Result<Report> {
    let listing = Listing::new(selection, options, format)?;
    let mut out = begin_records(format, &listing.layout.keys())?;
    listing.write(selection, &mut out)?;
    out.flush()?;
    Ok(Report::printed(None))
}

/// The default listing of some instructions of one thread, for other reports to show.
pub(super) fn excerpts(
    selection: &Selection,
    ranges: &[(ThreadId, std::ops::Range<u64>)],
) -> Result<Vec<Vec<String>>> {
    let fields = vec![Field::N, Field::Ip, Field::Symbol, Field::Asm, Field::Branch, Field::Marker];
    let options = Options { branches: false, fields, order: Order::Thread, syntax: Syntax::Intel };
    let listing = Listing::new(selection, &options, Format::Text)?;
    let excerpt = |(thread, numbers): &(ThreadId, std::ops::Range<u64>)| {
        let mut text = Vec::new();
        listing.write(&selection.excerpt(*thread, numbers.clone()), &mut text)?;
        Ok(String::from_utf8_lossy(&text).lines().map(str::to_owned).collect())
    };
    ranges.iter().map(excerpt).collect()
}

/// What the threads of a listing share.
struct Listing<'a, 't> {
    options: &'a Options,
    layout: Layout,
    functions: Option<&'a Functions<'t>>,
    origin: Time,
    /// For each instruction, the text of each run of fields that depend on it alone.
    texts: Vec<OnceLock<Box<[Box<str>]>>>,
}

impl<'a, 't> Listing<'a, 't> {
    fn new(selection: &'a Selection<'t>, options: &'a Options, format: Format) -> Result<Self> {
        let trace = selection.trace();
        let last_number =
            selection.threads().map(|thread| selection.window(thread.id).end).max().unwrap_or(0);
        let layout = Layout::new(trace, &options.fields, options.branches, format, last_number);
        let functions = layout.needs_names().then(|| selection.functions()).transpose()?;
        let texts = vec![OnceLock::new(); trace.instructions().len()];
        Ok(Self { options, layout, functions, origin: origin(trace)?, texts })
    }

    fn write(&self, selection: &Selection<'t>, out: &mut dyn Write) -> Result<()> {
        selection.list(self.options.order, out, |thread, sink| {
            let mut printer = Printer {
                listing: self,
                selection,
                sink,
                disassembler: None,
                place_texts: (u64::MAX, Vec::new()),
                targets: FxHashMap::default(),
                last_module: None,
            };
            selection.walk(thread, Needs::Threads, &mut printer)
        })
    }
}

/// Lists one thread.
struct Printer<'a, 't, 'o> {
    listing: &'a Listing<'a, 't>,
    selection: &'a Selection<'t>,
    sink: &'a mut Sink<'o>,
    disassembler: Option<Disassembler>,
    /// The text of each run of fields that depend on the place alone, and the version of the place.
    place_texts: (u64, Vec<Box<str>>),
    /// The text for where a branch went.
    targets: FxHashMap<(ModuleId, Address, bool), Box<str>>,
    last_module: Option<ModuleId>,
}

impl Printer<'_, '_, '_> {
    fn instruction_texts(&mut self, retired: &Retired) -> Box<[Box<str>]> {
        let Listing { layout, functions, options, .. } = self.listing;
        let (trace, instruction) = (self.selection.trace(), retired.instruction);
        let encoding = trace.encoding(instruction.encoding);
        let value = |field| match (field, functions) {
            (Field::Ip, _) => layout.address(instruction.address),
            (Field::Bytes, _) => hex::encode(encoding.bytes()).into(),
            (Field::Module, Some(all)) => all.get(all.of(retired.id)).module.clone().into(),
            (Field::Symbol, Some(all)) => all.symbol(instruction).into(),
            (Field::Source, Some(all)) => all.source_line(instruction).into(),
            (Field::Asm, Some(all)) => {
                let disassembler = self.disassembler.get_or_insert_with(|| Disassembler::new(options.syntax));
                assembly(disassembler, all, encoding, instruction).into()
            }
            _ => Value::Null,
        };
        layout.texts(Field::is_of_instruction, value).into()
    }

    fn place_value(&self, field: Field, place: &Place) -> Value {
        let time = place.time.0.checked_sub(self.listing.origin.0).filter(|_| place.time.0 > 0);
        match field {
            Field::Machine => crate::select::machine_name(self.selection.trace(), place.machine).into(),
            Field::Cpu => place.cpu.into(),
            Field::Comm => place.name.clone().into(),
            Field::Pid => place.thread.pid.0.into(),
            Field::Tid => place.thread.tid.0.into(),
            Field::Time => time.map_or(Value::Null, |time| self.listing.layout.time(time)),
            _ => Value::Null,
        }
    }

    fn refresh(&mut self, place: &Place) {
        if self.place_texts.0 != place.version {
            let texts = self.listing.layout.texts(Field::is_of_place, |field| self.place_value(field, place));
            self.place_texts = (place.version, texts);
        }
    }

    fn line(&mut self, retired: &Retired, time: Time) -> Result<()> {
        let (listing, instruction) = (self.listing, retired.instruction);
        let own = listing.texts[retired.id.index()].get_or_init(|| self.instruction_texts(retired));
        let layout = &listing.layout;
        let outcome = match retired.next.filter(|_| retired.taken && layout.shows_outcomes()) {
            Some(target) => {
                let is_implied = instruction.flow.is_direct() && !listing.options.branches;
                match (is_implied, instruction.flow) {
                    (true, Flow::Conditional) if layout.is_text() => layout.taken(),
                    (true, _) if layout.is_text() => "",
                    _ => self.targets.entry((instruction.module, target, is_implied)).or_insert_with(|| {
                        let symbol = listing
                            .functions
                            .and_then(|all| all.target_symbol(Some(instruction.module), target));
                        layout.target(target, symbol)
                    }),
                }
            }
            None if instruction.flow != Flow::Conditional => layout.no_outcome(),
            None if retired.taken => layout.taken(),
            None => layout.not_taken(),
        };
        layout.write_line(self.sink.at(time)?, retired.number, &self.place_texts.1, own, outcome);
        self.last_module = Some(instruction.module);
        Ok(())
    }
}

impl Analyzer for Printer<'_, '_, '_> {
    fn instructions(&mut self, stretch: &Stretch, place: &Place) -> Result<()> {
        self.refresh(place);
        let only_branches = self.listing.options.branches;
        let mut shown = stretch.instructions().filter(|it| !only_branches || (it.taken && it.next.is_some()));
        shown.try_for_each(|retired| self.line(&retired, place.time))
    }

    fn marker(&mut self, marker: &Marker, place: &Place) -> Result<()> {
        let Listing { layout, functions, .. } = self.listing;
        if !layout.has(Field::Marker) || marker.kind == MarkerKind::Time {
            return Ok(());
        }
        let symbol = |address| functions.and_then(|all| all.target_symbol(self.last_module, address));
        let (text, details) = markers::describe(self.selection, marker, place, symbol);
        if layout.is_text() {
            self.refresh(place);
            layout.write_marker(self.sink.at(place.time)?, &self.place_texts.1, &printable(&text));
            return Ok(());
        }
        let mut record = json!({});
        for field in layout.fields().filter(|&field| field.is_of_place() || field == Field::N) {
            record[field.key()] =
                if field == Field::N { marker.position.into() } else { self.place_value(field, place) };
        }
        details.as_object().into_iter().flatten().for_each(|(key, value)| record[key] = value.clone());
        record[if layout.format == Format::Csv { "marker" } else { "text" }] = text.into();
        Ok(write_record(self.sink.at(place.time)?, layout.format, &layout.keys(), &record)?)
    }
}

/// An instruction's text, with the name of a direct branch's target.
pub(super) fn assembly(
    disassembler: &mut Disassembler,
    functions: &Functions,
    encoding: &ptrec_trace::Encoding,
    instruction: &ptrec_trace::Instruction,
) -> String {
    let text = disassembler.text(encoding.bytes(), encoding.mode, instruction.address);
    match instruction
        .direct_target()
        .and_then(|target| functions.target_symbol(Some(instruction.module), target))
    {
        Some(symbol) => format!("{text} <{symbol}>"),
        None => text,
    }
}
