//! One file's symbols, wherever it was loaded.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::Result;
use ptrec_symbols::{DebugFile, ElfBytes, KERNEL_IMAGE};
use ptrec_trace::symbols::{LinkAddress, Position, Source, Symbols};
use ptrec_trace::{DataSymbol, MachineId, Module, Trace, demangle};

use super::debug_files::{self, FoundFile};

/// What all the modules that were mapped from one file share.
pub(crate) struct Image {
    pub path: String,
    /// The last part of the path.
    pub name: String,
    pub machine: MachineId,
    pub symbols: Symbols,
    /// The first address of each function that ran.
    pub(super) ran: Vec<LinkAddress>,
    /// Files that the user offered for it, and that come from another build.
    mismatched: Vec<PathBuf>,
    is_kernel_image: bool,
    debug_file: Option<FoundFile>,
    separate_source: OnceLock<Source>,
}

impl Image {
    pub(super) fn load(trace: &Trace, module: &Module, debug_folders: &[PathBuf]) -> Result<Self> {
        let mut symbols = module.symbols.map(|id| trace.symbols(id)).transpose()?.unwrap_or_default();
        let path = Path::new(OsStr::from_bytes(&module.path));
        let mut mismatched = Vec::new();
        let is_kernel_image = module.path == KERNEL_IMAGE;
        let mut debug_file = None;
        if is_kernel_image {
            debug_file = debug_files::find_vmlinux(&symbols.build_id, debug_folders, &mut mismatched);
        } else if !symbols.segments.is_empty() && symbols.source.lines.is_empty() {
            debug_file = debug_files::find(path, &symbols, debug_folders, &mut mismatched);
            if let Some(file) = debug_file.as_ref().and_then(|found| DebugFile::parse(&found.bytes)) {
                file.add_names(&mut symbols);
            }
        }
        Ok(Self {
            path: path.to_string_lossy().into_owned(),
            name: path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned(),
            machine: module.machine,
            symbols,
            ran: Vec::new(),
            mismatched,
            is_kernel_image,
            debug_file,
            separate_source: OnceLock::new(),
        })
    }

    /// Its lines. Those of a separate debug file are read on the first call.
    pub fn source(&self) -> &Source {
        let Some(found) = &self.debug_file else { return &self.symbols.source };
        self.separate_source.get_or_init(|| {
            let Some(file) = DebugFile::parse(&found.bytes) else { return Source::default() };
            if self.is_kernel_image {
                return file.kernel_source(&self.symbols);
            }
            let supplement = found.supplement.as_deref().and_then(DebugFile::parse);
            file.source(&self.symbols, supplement.as_ref(), &self.ran)
        })
    }

    /// The variables that its separate debug file names, if it has one.
    pub fn variables_of_debug_file(&self) -> Vec<DataSymbol> {
        let file = self.debug_file.as_ref().filter(|_| !self.is_kernel_image);
        file.map(|found| ptrec_symbols::variables(ElfBytes::whole(&found.bytes))).unwrap_or_default()
    }

    /// Warnings about debug files that could not be used.
    pub(super) fn warnings(&self) -> impl Iterator<Item = String> {
        self.mismatched.iter().map(|path| {
            let path = path.display();
            let name = &self.name;
            let build_id = &self.symbols.build_id;
            if build_id.is_empty() && self.is_kernel_image {
                return format!("{path} is ignored, because the trace does not have the kernel's build-id");
            }
            let wanted = if build_id.is_empty() {
                String::new()
            } else {
                format!(" (build-id {})", hex::encode(build_id))
            };
            format!("{path} is not from the build of {name} that was recorded{wanted}, and is ignored")
        })
    }

    /// Whether its lines come from one of the system's debug packages.
    pub fn has_system_source(&self) -> bool {
        self.debug_file.as_ref().is_some_and(|found| found.is_system)
    }

    /// What people call the function at this index of its symbols.
    pub fn function_name(&self, index: usize) -> String {
        self.symbols.functions[index].display_name(&self.name)
    }

    /// `function+0x12`, if a function holds the address.
    pub fn symbol_at(&self, address: LinkAddress) -> Option<String> {
        let index = self.symbols.function_at(address)?;
        Some(match address.0 - self.symbols.functions[index].start.0 {
            0 => self.function_name(index),
            offset => format!("{}+{offset:#x}", self.function_name(index)),
        })
    }

    /// `file.c:12`, followed by the calls that the line was inlined by.
    pub fn line_at(&self, address: LinkAddress) -> Option<String> {
        let source = self.source();
        let text = |position: Position| format!("{}:{}", source.files[position.file as usize], position.line);
        let line = source.line_at(address)?;
        let inlined = source.inlined_calls(line).map(|call| {
            format!(" ({} inlined at {})", demangle(&call.name), call.position.map_or("?".to_owned(), text))
        });
        Some(std::iter::once(text(line.position)).chain(inlined).collect())
    }
}
