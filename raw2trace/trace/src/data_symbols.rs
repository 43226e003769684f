//! The names of global and static variables. Only a trace with memory accesses has them.

use crate::symbols::LinkAddress;

/// A variable in a file's symbol table.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DataSymbol {
    /// Its first address. For a thread-local variable it is the offset in the file's thread-local block.
    pub start: LinkAddress,
    /// Its length in bytes.
    pub size: u64,
    /// Its name, which may be mangled.
    pub name: String,
    /// The source file of a static variable, as the symbol table names it. It is empty for any other.
    pub source_file: String,
    /// Whether the table gives no size, so that `size` reaches to the next symbol or the section's end.
    pub is_label: bool,
    /// Whether each thread has its own copy.
    pub is_thread_local: bool,
}
