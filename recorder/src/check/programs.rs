//! The self-test's programs. Each runs the same instructions every time, and few enough to single-step.

use object::elf;

const LOAD_ADDRESS: u64 = 0x40_0000;
const HEADERS_LENGTH: u64 = 64 + 56;

/// Assembles position-independent code, and gives its bytes.
macro_rules! assembled {
    ($($line:literal),* $(,)?) => {{
        let (start, end): (*const u8, *const u8);
        // SAFETY: the code is only assembled into read-only data, where it lies between the two labels.
        unsafe {
            std::arch::asm!(
                "lea {start}, [rip + 98f]",
                "lea {end}, [rip + 99f]",
                ".pushsection .rodata",
                "98:",
                $($line,)*
                "mov eax, 60; xor edi, edi; syscall", // exit(0)
                "99:",
                ".popsection",
                start = out(reg) start,
                end = out(reg) end,
                options(nomem, nostack),
            );
            std::slice::from_raw_parts(start, end.addr() - start.addr())
        }
    }};
}

/// Names, and ELF files.
pub fn all() -> [(&'static str, Vec<u8>); 3] {
    // Branches on pseudo-random bits, an indirect jump, recursion deeper than the CPU's return stack, and `rep`.
    let branches = assembled!(
        "mov ebx, 1; mov r12d, 600",
        "2: imul ebx, ebx, 1664525; add ebx, 1013904223; js 3f; nop",
        "3: mov eax, ebx; shr eax, 29; lea rdx, [rip + 4f]; add rax, rdx; jmp rax",
        "4: .fill 8, 1, 0x90",
        "mov ecx, 2; call 5f; dec r12d; jnz 2b",
        "mov ecx, 100; call 5f",
        "lea rdi, [rsp - 512]; mov ecx, 300; rep stosb; jmp 7f",
        "5: jrcxz 6f; dec ecx; call 5b",
        "6: ret",
        "7:",
    );
    // Syscalls that succeed, fail and sleep, and page faults.
    let syscalls = assembled!(
        "mov r12d, 8; mov rbx, rsp",
        "2: mov eax, 39; syscall",                          // getpid()
        "mov eax, 3; mov edi, -1; syscall",                 // close(-1)
        "push 1000000; push 0",                             // a millisecond
        "mov eax, 35; mov rdi, rsp; xor esi, esi; syscall", // nanosleep
        "sub rbx, 8192; mov [rbx], eax",
        "dec r12d; jnz 2b",
    );
    // A handler for a signal that the program sends itself.
    let signals = assembled!(
        "lea rax, [rip + 3f]; lea rdx, [rip + 4f]",
        "push 0; push rdx; push 0x04000000; push rax", // the handler, SA_RESTORER, the restorer and no mask
        "mov eax, 13; mov edi, 10; mov rsi, rsp; xor edx, edx; mov r10d, 8; syscall", // rt_sigaction(SIGUSR1)
        "mov r12d, 5",
        "2: mov eax, 39; syscall; mov edi, eax; mov esi, 10; mov eax, 62; syscall", // kill(getpid(), SIGUSR1)
        "dec r12d; jnz 2b; jmp 5f",
        "3: ret",
        "4: mov eax, 15; syscall", // rt_sigreturn()
        "5:",
    );
    [("branches", branches), ("syscalls", syscalls), ("signals", signals)]
        .map(|(name, code)| (name, executable(code)))
}

/// An ELF file with one segment, which is the whole file.
fn executable(code: &[u8]) -> Vec<u8> {
    let size = HEADERS_LENGTH + code.len() as u64;
    // Each field is a value and its length.
    let file_header = [(2, 2), (62, 2), (1, 4), (LOAD_ADDRESS + HEADERS_LENGTH, 8), (64, 8), (0, 8), (0, 4)];
    let table_sizes = [(64, 2), (56, 2), (1, 2), (0, 6)];
    let segment =
        [(1, 4), (5, 4), (0, 8), (LOAD_ADDRESS, 8), (LOAD_ADDRESS, 8), (size, 8), (size, 8), (4096, 8)];
    // 64 bits, little-endian, version 1. Then: an executable for x86-64, whose segment is loaded to read and run.
    let mut file = [elf::ELFMAG.as_slice(), &[2, 1, 1], &[0; 9]].concat();
    for (value, length) in [file_header.as_slice(), &table_sizes, &segment].concat() {
        file.extend(&value.to_le_bytes()[..length]);
    }
    [file.as_slice(), code].concat()
}
