//! The functions that `--calls` names, and whether their calls are all that they did.

use anyhow::{Result, bail, ensure};
use ptrec_cli::printable;
use ptrec_trace::{InstructionId, demangle};

use crate::code::{Function, Image};
use crate::filter::{NamedCode, Pattern};
use crate::{Functions, Selection};

/// Each takes a walk of its own.
const MOST_FUNCTIONS: usize = 64;

pub struct Subjects<'a> {
    /// Those that ran.
    pub functions: Vec<&'a Function>,
    /// A function in which an inlined copy of one of them ran.
    pub inlined_into: Option<&'a Function>,
}

pub fn find<'a>(selection: &'a Selection, typed: &str, modules: &[String]) -> Result<Subjects<'a>> {
    let all = selection.functions()?;
    let named = NamedCode::find(all, modules, &[typed.to_owned()]);
    let is_named =
        |function: &&Function| named.as_ref().is_ok_and(|named| named.functions[function.id.index()]);
    let in_modules = NamedCode::find(all, modules, &[])?;
    let inlined_into = all.all().iter().filter(|it| in_modules.has_image(it.image) && !is_named(it));
    let inlined_into = with_inlined_copy(selection, all, &Pattern::new(typed), inlined_into);
    let mut functions: Vec<&Function> = all.all().iter().filter(is_named).collect();
    let typed = printable(typed.trim());
    if let Some(host) = inlined_into.filter(|_| functions.is_empty()) {
        bail!(
            "'{typed}' was inlined into {} and has no calls; compare the calls of a function around it, or give it \
             __attribute__((noipa)) or #[inline(never)]",
            printable(&host.name)
        );
    }
    if let Err(unknown) = named {
        bail!("{unknown}. A function that the compiler inlined has no calls");
    }
    let had_any = !functions.is_empty();
    functions.retain(|function| !function.is_kernel && !function.is_trampoline && function.symbol.is_some());
    ensure!(
        !had_any || !functions.is_empty(),
        "'{typed}' is a PLT stub, a thunk, kernel code or code without bounds; name a function of user code"
    );
    ensure!(
        functions.len() <= MOST_FUNCTIONS,
        "'{typed}' fits {} functions that ran, and --calls takes at most {MOST_FUNCTIONS}",
        functions.len()
    );
    Ok(Subjects { functions, inlined_into })
}

/// The first of these functions that ran code which was inlined from one that the pattern fits.
fn with_inlined_copy<'a>(
    selection: &Selection,
    all: &'a Functions,
    pattern: &Pattern,
    candidates: impl Iterator<Item = &'a Function>,
) -> Option<&'a Function> {
    // For each of an image's inlined calls, whether it or one around it fits. A caller comes before its callees.
    let fitting_calls = |image: &Image| {
        let mut fits = Vec::new();
        // Reading the lines of every system library would take longer than the comparison.
        for call in if image.has_system_source() { &[] } else { &image.source().inlined[..] } {
            let is_inside = call.caller.is_some_and(|caller| fits.get(caller as usize) == Some(&true));
            fits.push(
                is_inside || pattern.matches(&call.name) || pattern.matches_function(&demangle(&call.name)),
            );
        }
        Some(fits).filter(|fits| fits.contains(&true))
    };
    let fitting: Vec<Option<Vec<bool>>> = all.images().iter().map(fitting_calls).collect();
    let mut is_candidate = vec![false; all.all().len()];
    candidates.for_each(|function| is_candidate[function.id.index()] = true);
    let instructions = selection.trace().instructions().iter().zip((0..).map(InstructionId));
    instructions.filter(|(_, id)| is_candidate[all.of(*id).index()]).find_map(|(instruction, id)| {
        let fits = fitting[all.containing(id).image].as_ref()?;
        let (image, address) = all.image_at(instruction);
        fits.get(image.source().line_at(address)?.inlined? as usize)?.then(|| all.containing(id))
    })
}
