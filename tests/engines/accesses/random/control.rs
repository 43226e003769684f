//! The shape of a program: its start, and its branches, loops, calls and stack frames.

use super::operands::Index;
use super::source::{
    ARENA_BYTES, FS_BASE, GS_BASE, HIGH_ARENA, LOW_ARENA, R10, R11, RAX, RBP, RCX, Register, Source, emit,
};
use crate::accesses::{has_avx2, has_avx512};

const STATEMENTS: u32 = 110;
/// How often they run in a round, each time with other data.
const TURNS: u32 = 16;
const CHAINS: u32 = 2000;
const FUNCTIONS: u32 = 3;
const DEEPEST: u32 = 3;
/// Statements this deep have no others inside, and call nothing.
const IN_FUNCTION: u32 = DEEPEST;

impl Source {
    pub fn mixed_program(self) -> String {
        self.program(|source| {
            source.repeat(TURNS, |source| (0..STATEMENTS).for_each(|_| source.statement(0)))
        })
    }

    pub fn program_of_arithmetic(self) -> String {
        self.program(|source| (0..CHAINS).for_each(|_| source.chain_of_arithmetic()))
    }

    fn program(mut self, round: impl FnOnce(&mut Self)) -> String {
        self.text += "#include \"rounds.h\"\n";
        self.start_of_round();
        emit!(self, "BEGIN");
        round(&mut self);
        emit!(self, "jmp checked_to");
        for function in 0..FUNCTIONS {
            self.forget_all();
            emit!(self, "function{function}:");
            self.block(IN_FUNCTION);
            emit!(self, "ret");
        }
        emit!(self, "END");
        emit!(self, "skip_fault: mov rax, [after_fault]; mov SAVED_RIP, rax; SIGRETURN");
        emit!(
            self,
            ".data; has_base: .long 0; arena_file: .asciz \"arena\"; .bss; .balign 64; saved_state: .skip 4096; after_fault: .skip 8"
        );
        self.text
    }

    /// Maps the arenas anew, and sets every register. The segments' bases are set only in the first round.
    fn start_of_round(&mut self) {
        emit!(self, "SYSCALL(2, offset arena_file, 0, 0); mov r8, rax; xor r9d, r9d; mov r10d, 0x12");
        for (arena, segment, base) in [(LOW_ARENA, 0x1002, FS_BASE), (HIGH_ARENA, 0x1001, GS_BASE)] {
            emit!(self, "movabs rdi, {arena}; mov esi, {ARENA_BYTES}; mov edx, 3; mov eax, 9; syscall");
            emit!(self, "bts dword ptr [has_base], {}; jc 1f", segment % 4);
            emit!(self, "mov edi, {segment}; movabs rsi, {base}; mov eax, 158; syscall; 1:");
        }
        emit!(self, "SYSCALL(3, r8d, 0, 0); mov qword ptr [on_fault], offset skip_fault");
        emit!(self, "mov esp, {}; cmp eax, eax", LOW_ARENA + ARENA_BYTES - 256);
        for register in Register::all() {
            emit!(self, "movabs {register}, {}", self.random.i64(..));
        }
        let (load, count) = match (has_avx512(), has_avx2()) {
            (true, _) => ("vmovups zmm", 32),
            (_, true) => ("vmovups ymm", 16),
            _ => ("movups xmm", 16),
        };
        for number in 0..count {
            emit!(self, "{load}{number}, [arena + {}]", 64 * number);
            if has_avx512() {
                emit!(self, "kmovq k{}, [arena + {}]", number % 8, 8 * number);
            }
        }
    }

    fn block(&mut self, depth: u32) {
        (0..self.random.u32(1..7)).for_each(|_| self.statement(depth));
    }

    fn statement(&mut self, depth: u32) {
        match self.random.u32(..if depth < DEEPEST { 40 } else { 33 }) {
            0..2 => self.chain_of_arithmetic(),
            2..17 => self.arithmetic(),
            17..33 => self.access(),
            33..36 => self.branch(depth + 1),
            36 if depth < 2 => {
                let turns = self.random.u32(2..5);
                self.repeat(turns, |source| source.block(depth + 1));
            }
            36 | 37 => self.frame(depth + 1),
            38 => self.call(),
            _ => self.rarity(),
        }
    }

    fn repeat(&mut self, turns: u32, body: impl FnOnce(&mut Self)) {
        let label = self.new_label();
        emit!(self, ".lcomm {label}_left, 4; mov dword ptr [rip + {label}_left], {turns}; {label}:");
        self.forget_all();
        body(self);
        emit!(self, "dec dword ptr [rip + {label}_left]; jnz {label}");
    }

    fn branch(&mut self, depth: u32) {
        let (label, register) = (self.new_label(), self.register());
        match self.random.u32(..5) {
            0 => emit!(self, "j{} {label}", self.choose(&["c", "nz", "s", "le"])),
            1 => emit!(self, "jrcxz 1f; jmp 2f; 1: jmp {label}; 2:"),
            2 => {
                emit!(
                    self,
                    "and {register}, 1; jmp [2f + 8 * {register}]; .data; 2: .quad 1f, {label}; .text; 1:"
                );
                self.set_bounds(register, Some((0, 1)));
            }
            // It mostly goes one way, as the branches in a hot path do.
            _ => emit!(self, "test {}, 15; j{} {label}", register.low(8), self.choose(&["z", "nz"])),
        }
        let if_skipped = self.bounds;
        self.block(depth);
        emit!(self, "{label}:");
        for (bounds, if_skipped) in self.bounds.iter_mut().zip(if_skipped) {
            *bounds = bounds.zip(if_skipped).map(|(one, other)| (one.0.min(other.0), one.1.max(other.1)));
        }
    }

    /// A block with something on the stack.
    fn frame(&mut self, depth: u32) {
        let (saved, restored, bytes) = (self.register(), self.register(), 8 * self.random.u32(1..9));
        let (label, of_saved) = (self.new_label(), self.bounds_of(saved));
        let kind = self.random.u32(..9);
        let (before, after) = match kind {
            0 | 1 => (format!("push {saved}"), format!("pop {restored}")),
            2 => (format!("push {}", saved.low(16)), format!("pop {}", restored.low(16))),
            3 => (format!("sub rsp, {bytes}"), format!("lea rsp, [rsp + {bytes}]")),
            4 => (format!("enter {bytes}, {}; push rbp", self.random.u32(..2)), "pop rbp; leave".to_owned()),
            5 => ("push rbp; mov rbp, rsp; and rsp, -32; push rbp".to_owned(), "pop rbp; leave".to_owned()),
            6 => (format!("mov {saved}, rsp; sub rsp, {bytes}; push {saved}"), "pop rsp".to_owned()),
            7 => (format!("push [rsp + 8]; call 1f; jmp {label}; 1:"), format!("ret 8; {label}:")),
            _ => (format!("push offset {label}"), format!("ret; {label}:")),
        };
        emit!(self, "{before}");
        if kind > 2 {
            self.forget(&[saved, RBP]);
        }
        self.block(depth);
        emit!(self, "{after}");
        self.forget(&[RBP]);
        self.set_bounds(restored, of_saved.filter(|_| kind < 2));
    }

    fn call(&mut self) {
        let (function, register) = (format!("function{}", self.random.u32(..FUNCTIONS)), self.register());
        match self.random.u32(..4) {
            0 => emit!(self, "call {function}"),
            1 => emit!(self, "lea {register}, [rip + {function}]; call {register}"),
            2 => emit!(self, "push offset {function}; call [rsp]; pop {register}"),
            _ => {
                let operand = self.operand(Index::Any);
                emit!(self, "mov qword ptr {operand}, offset {function}; call qword ptr {operand}");
            }
        }
        self.forget_all();
    }

    /// What leaves translated code, or changes registers in a way of its own.
    fn rarity(&mut self) {
        let (register, other) = (self.register(), self.register());
        match self.random.u32(..12) {
            0 => {
                // It is `getuid`.
                emit!(self, "mov eax, 102; syscall; prefetcht0 [rcx]; prefetcht0 [r10]");
                self.forget(&[RAX, RCX, R10, R11]);
            }
            1 if !self.never_stops => {
                // Now and then it faults, and the handler skips it.
                self.make_small(register);
                emit!(self, "mov qword ptr [rip + after_fault], offset 1f; test {}, 7; jnz 1f", other.low(8));
                emit!(self, "add [{register}], {other}; 1:");
            }
            2..5 => {
                self.point_into_arena(register);
                emit!(self, "xchg rsp, {register}; push rax; pop [rsp + 8]; xchg {register}, rsp");
            }
            5..8 => {
                emit!(self, "and ecx, 3; inc ecx; 1: prefetcht0 [{register} + 4 * rcx]; loop 1b");
                self.set_bounds(RCX, Some((0, 0)));
            }
            _ => {
                emit!(self, "movq xmm1, {other}; paddb xmm1, xmm2; movq {register}, xmm1");
                self.forget(&[register]);
            }
        }
    }
}
