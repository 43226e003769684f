//! The names of functions, worked out on first use and then kept.
//!
//! A large program has hundreds of thousands of functions, of which few run, and a caller asks about the same ones
//! millions of times. So a file's symbols are decompressed when the first of its instructions is named, and each name is
//! demangled once. Processes load a library at different addresses, which makes many modules of one file. They share
//! its names.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;

use rustc_hash::FxHashMap;

use crate::symbols::{Source, Symbols};
use crate::{Instruction, Module, Result, SymbolsId};

/// The cache behind [`Trace::function_name`](crate::Trace::function_name).
pub(crate) struct FunctionNames {
    /// For each module, an index into `files`.
    file_of_module: Vec<usize>,
    files: Vec<OnceLock<FileNames>>,
}

struct FileNames {
    symbols: Symbols,
    /// The last part of the file's path.
    file_name: String,
    owners_of_cold_parts: HashMap<usize, usize>,
    /// One for each of the symbols' functions.
    names: Vec<OnceLock<Box<str>>>,
}

impl FunctionNames {
    pub fn new(modules: &[Module]) -> Self {
        // A function without a name is called after its file, so the path is part of the key.
        let mut indexes = FxHashMap::default();
        let mut file_of_module = Vec::with_capacity(modules.len());
        for module in modules {
            let next = indexes.len();
            file_of_module.push(*indexes.entry((module.symbols, &module.path)).or_insert(next));
        }
        Self { file_of_module, files: (0..indexes.len()).map(|_| OnceLock::new()).collect() }
    }

    /// Names the function that holds an instruction of `module`. `load` reads symbols from the trace.
    pub fn of(
        &self,
        instruction: &Instruction,
        module: &Module,
        load: impl FnOnce(SymbolsId) -> Result<Symbols>,
    ) -> Result<Option<&str>> {
        let Some(symbols) = module.symbols else { return Ok(None) };
        let slot = &self.files[self.file_of_module[instruction.module.index()]];
        let file = match slot.get() {
            Some(file) => file,
            None => {
                // Threads that come here at once each load the symbols, and one result is kept. An error is not kept.
                let loaded = FileNames::new(load(symbols)?, &module.path);
                slot.get_or_init(|| loaded)
            }
        };
        Ok(file.name_at(module.offset_of(instruction.address)))
    }
}

impl FileNames {
    fn new(mut symbols: Symbols, path: &[u8]) -> Self {
        // Source lines can be far larger than the rest, and names do not need them.
        symbols.source = Source::default();
        let path = Path::new(OsStr::from_bytes(path));
        Self {
            file_name: path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned(),
            owners_of_cold_parts: symbols.owners_of_cold_parts(),
            names: vec![OnceLock::new(); symbols.functions.len()],
            symbols,
        }
    }

    fn name_at(&self, offset: u64) -> Option<&str> {
        let part = self.symbols.function_at(self.symbols.link_address(offset))?;
        let index = self.owners_of_cold_parts.get(&part).copied().unwrap_or(part);
        let function = &self.symbols.functions[index];
        Some(self.names[index].get_or_init(|| function.display_name(&self.file_name).into()))
    }
}
