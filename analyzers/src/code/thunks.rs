//! Recognises thunks: functions that stand in for one indirect branch or one return, against speculative execution.
//!
//! Their names change with each compiler and kernel, so they are known by the instructions that ran in them. A thunk
//! has nothing but branches, padding, barriers and its own bookkeeping, and it is one of these:
//!
//! - A retpoline or return thunk that replaces or drops the return address of a call that it has just made.
//! - An indirect jump through a register.
//! - A bare return that other functions jump to and none calls. An empty function has the same instructions.

use iced_x86::{Mnemonic, OpKind, Register};
use ptrec_trace::{Address, Encoding, Flow, Instruction, InstructionId, ModuleId, Trace};
use rustc_hash::FxHashMap;

use super::{FunctionId, FunctionPosition, Functions, decode};

/// The registers in which a user's function gets its arguments. A jump through one is that function's own work.
const ARGUMENTS: [Register; 6] =
    [Register::RDI, Register::RSI, Register::RDX, Register::RCX, Register::R8, Register::R9];

/// What an instruction could be doing in a thunk.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// Padding, a barrier, a direct jump, or the kernel's count of its call depth.
    Neutral,
    Call,
    /// It overwrites or skips the word on top of the stack.
    DropsReturnAddress,
    JumpThrough(Register),
    Return,
    /// No thunk does this.
    Work,
}

/// What the instructions that ran say about one function.
#[derive(Clone, Copy, Default)]
struct Observations {
    /// Whether it ran an instruction that no thunk has.
    works: bool,
    was_entered: bool,
    calls: bool,
    drops_return_address: bool,
    jumps_through_register: bool,
    returns: bool,
    is_called: bool,
    /// Two of the other functions that jump to it.
    jumped_to_by: [Option<FunctionId>; 2],
}

impl Observations {
    /// Without its first instruction, what ran may be just the end of an ordinary function.
    fn only_branches(&self) -> bool {
        self.was_entered && !self.works
    }

    fn forwards(&self) -> bool {
        self.only_branches() && (self.drops_return_address || (self.jumps_through_register && !self.calls))
    }
}

/// Code at an address. The kernel's modules share one address space, and each user module has its own.
type CodeAddress = (Option<ModuleId>, Address);

fn code_address(from: &Instruction, address: Address) -> CodeAddress {
    ((!address.is_kernel()).then_some(from.module), address)
}

/// For each function, whether it is a thunk.
pub(super) fn find(trace: &Trace, functions: &Functions) -> Vec<bool> {
    let roles: Vec<Role> = trace.encodings().iter().map(role).collect();
    let all = || (0..).map(InstructionId).zip(trace.instructions());
    let mut observed = vec![Observations::default(); functions.all().len()];
    for (id, instruction) in all() {
        let of_function = &mut observed[functions.of(id).index()];
        of_function.was_entered |= functions.position(id) == FunctionPosition::Entry;
        match roles[instruction.encoding.index()] {
            Role::Neutral | Role::DropsReturnAddress => {}
            Role::Call => of_function.calls = true,
            Role::JumpThrough(register)
                if instruction.address.is_kernel() || !ARGUMENTS.contains(&register) =>
            {
                of_function.jumps_through_register = true;
            }
            Role::Return => of_function.returns = true,
            Role::JumpThrough(_) | Role::Work => of_function.works = true,
        }
    }

    // The second pass looks at who branches to whom. Few functions are still candidates, so only their instructions
    // need an index.
    let candidates: FxHashMap<CodeAddress, InstructionId> = all()
        .filter(|(id, _)| observed[functions.of(*id).index()].only_branches())
        .map(|(id, instruction)| (code_address(instruction, instruction.address), id))
        .collect();
    for (id, instruction) in all() {
        let Some(target) = instruction.direct_target() else { continue };
        let Some(&target) = candidates.get(&code_address(instruction, target)) else { continue };
        let from = functions.of(id);
        let to = functions.of(target);
        let target_role = roles[trace.instruction(target).encoding.index()];
        if instruction.flow == Flow::Call {
            observed[to.index()].is_called |= from != to;
            if target_role == Role::DropsReturnAddress {
                observed[from.index()].drops_return_address = true;
                observed[to.index()].drops_return_address = true;
            }
        } else if from != to {
            let jumpers = &mut observed[to.index()].jumped_to_by;
            if jumpers[0] != Some(from) {
                *jumpers = [Some(from), jumpers[0]];
            }
        }
    }

    let is_return_thunk = |it: &Observations| {
        let is_shared = match it.jumped_to_by {
            [Some(_), Some(_)] => true,
            [Some(only), None] => observed[only.index()].forwards(),
            [None, _] => false,
        };
        it.only_branches() && it.returns && !it.calls && !it.is_called && is_shared
    };
    observed.iter().map(|it| it.forwards() || is_return_thunk(it)).collect()
}

fn role(encoding: &Encoding) -> Role {
    match encoding.flow {
        Flow::Jump | Flow::Conditional => return Role::Neutral,
        Flow::Call => return Role::Call,
        Flow::Return => return Role::Return,
        _ => {}
    }
    let Some(instruction) = decode(encoding) else { return Role::Work };
    let is_stack_pointer = |register| matches!(register, Register::RSP | Register::ESP);
    let changes_stack_pointer = is_stack_pointer(instruction.op0_register());
    let is_on_stack =
        is_stack_pointer(instruction.memory_base()) && instruction.memory_index() == Register::None;
    let writes_memory = instruction.op0_kind() == OpKind::Memory;
    let is_per_cpu = writes_memory && instruction.memory_segment() == Register::GS;
    match instruction.mnemonic() {
        Mnemonic::Nop | Mnemonic::Endbr64 | Mnemonic::Endbr32 | Mnemonic::Lfence | Mnemonic::Pause => {
            Role::Neutral
        }
        Mnemonic::Sar | Mnemonic::Shl | Mnemonic::Inc | Mnemonic::Mov if is_per_cpu => Role::Neutral,
        Mnemonic::Mov if writes_memory && is_on_stack && instruction.memory_displacement64() == 0 => {
            Role::DropsReturnAddress
        }
        Mnemonic::Lea if changes_stack_pointer && is_on_stack => Role::DropsReturnAddress,
        Mnemonic::Add if changes_stack_pointer => Role::DropsReturnAddress,
        Mnemonic::Jmp if instruction.op0_kind() == OpKind::Register => {
            Role::JumpThrough(instruction.op0_register())
        }
        _ => Role::Work,
    }
}
