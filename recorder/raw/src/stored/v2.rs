//! What version 2 of the recording format adds to version 1. Files that hold this exist, so nothing here may change.

use crate::stored_struct;

stored_struct! {
    PageList for crate::PageList { file_length: u64, numbers: Vec<u64>, is_last: bool }
}
