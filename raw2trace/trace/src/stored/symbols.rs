//! A section of symbols.

use ptrec_raw::stored::Stored;

use super::v1;
use crate::symbols::Symbols;

impl Symbols {
    /// The form in which a trace stores them.
    #[doc(hidden)]
    pub fn to_bytes(&self) -> Vec<u8> {
        postcard::to_stdvec(&v1::Symbols::store(self)).expect("writing to memory cannot fail")
    }

    /// The reverse of [`Self::to_bytes`], or `None` if the bytes are damaged.
    #[doc(hidden)]
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let symbols = postcard::from_bytes::<v1::Symbols>(bytes).ok()?.load();
        symbols.source.indexes_are_valid().then_some(symbols)
    }
}
