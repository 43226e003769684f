//! One line a call stack, as flame graph tools read.

use std::io::Write;

use anyhow::Result;
use ptrec_cli::printable;

use crate::analysis::CallTree;
use crate::{Function, Selection};

pub(super) fn write(selection: &Selection, out: &mut dyn Write) -> Result<()> {
    let tree = CallTree::of(selection)?;
    // A `;` separates frames, and the tools colour a name that ends in `_[k]` as the kernel's.
    let name = |it: &Function| printable(&it.name).replace(';', ":") + if it.is_kernel { "_[k]" } else { "" };
    let names: Vec<String> = selection.functions()?.all().iter().map(name).collect();
    for node in tree.nodes[1..].iter().filter(|node| node.own > 0) {
        let callers =
            std::iter::successors(Some(node), |node| (node.parent != 0).then(|| &tree.nodes[node.parent]));
        let mut stack: Vec<&str> = callers.map(|node| &*names[node.function.index()]).collect();
        stack.reverse();
        writeln!(out, "{} {}", stack.join(";"), node.own)?;
    }
    Ok(())
}
