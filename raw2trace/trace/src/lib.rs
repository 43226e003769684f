//! Reads and writes ptrec's instruction traces.
