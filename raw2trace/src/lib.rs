//! The converter behind the raw2trace command.
