//! The recorder behind the ptrec command.
