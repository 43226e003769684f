//! The reports behind the ptreport command.
