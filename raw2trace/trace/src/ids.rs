//! Indexes into a trace's tables. Each table has a type of its own, so that mixing them up fails to compile.

macro_rules! table_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        pub struct $name(pub u32);

        impl $name {
            /// Returns the index, for a table of your own that runs parallel to the trace's.
            #[inline]
            pub const fn index(self) -> usize {
                self.0 as usize
            }
        }
    };
}

table_id!(
    /// An index into [`Trace::encodings`](crate::Trace::encodings).
    EncodingId
);
table_id!(
    /// An index into [`Trace::instructions`](crate::Trace::instructions).
    InstructionId
);
table_id!(
    /// Identifies a basic block: instructions of one module at consecutive addresses, of which only the last may
    /// branch. Blocks may overlap. [`Trace::block`](crate::Trace::block) gives the instructions.
    BlockId
);
table_id!(
    /// An index into [`Trace::modules`](crate::Trace::modules).
    ModuleId
);
table_id!(
    /// Identifies the function and line tables of one file, which all modules mapped from that file share.
    SymbolsId
);
table_id!(
    /// An index into [`Trace::threads`](crate::Trace::threads). Unlike a [`Tid`](crate::Tid), it is never reused.
    ThreadId
);
table_id!(
    /// Identifies the host, which is 0, or a virtual machine. Guest `n` is at index `n - 1` in
    /// [`Info::guests`](crate::Info::guests).
    MachineId
);
table_id!(
    /// An index into [`Chunk::runs`](crate::Chunk::runs). It means nothing in another chunk.
    RunId
);
