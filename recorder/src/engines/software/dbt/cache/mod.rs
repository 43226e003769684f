//! The code cache of one address space: where fragments lie, and how threads get from one to the next.

mod code_cache;
mod indirect_table;
mod mapper;
mod page_index;
mod placed;
mod spare_memory;
mod syscall_classes;
mod thread_memory_pool;
mod unit;
mod units;

pub use code_cache::CodeCache;
pub use mapper::Mapper;
pub use spare_memory::SpareMemory;
pub use thread_memory_pool::ThreadMemoryPool;
pub use units::UnitId;
