// For programs whose accesses are the same in every round. Only those between BEGIN and END are checked.
//
// The first argument is the number of rounds. With a second, there is a storm of timer signals. On SIGSEGV the program goes
// on at the address in `on_fault`, as a signal handler. Handlers have a stack of their own, and so has the program.
.intel_syntax noprefix

#define SYSCALL(number, a, b, c) mov edi, a; mov esi, b; mov edx, c; mov eax, number; syscall
#define SIGRETURN add rsp, 8; mov eax, 15; syscall
// Where a signal handler finds a register of the code that it interrupted.
#define SAVED_RDI qword ptr [rdx + 104]
#define SAVED_RCX qword ptr [rdx + 152]
#define SAVED_RIP qword ptr [rdx + 168]

#define FIRST_WAIT 60

#define BEGIN checked_from:
#define END checked_to: jmp next_round

.data
.balign 64
rounds_left: .quad 0
on_fault: .quad 0
// SA_RESTORER, SA_ONSTACK and SA_SIGINFO. A handler of faults need not return, so it also has SA_NODEFER.
timer_action: .quad timer_handler, 0x0c000004, 0, 0
fault_action: .quad fault_handler, 0x4c000004, 0, 0
handlers_stack: .quad handlers_frames, 0, 65536
timer: .quad 0, 0, 0
microseconds: .quad FIRST_WAIT

.bss
.balign 4096
handlers_frames: .skip 65536
.skip 4096
top: .skip 4096

.text
.globl _start
_start:
    mov rsi, [rsp + 16]
    xor eax, eax
1:  movzx ecx, byte ptr [rsi]
    inc rsi
    sub ecx, '0'
    jb 2f
    imul eax, eax, 10
    add eax, ecx
    jmp 1b
2:  mov [rounds_left], rax
    mov r10d, 8
    SYSCALL(131, offset handlers_stack, 0, 0)
    SYSCALL(13, 11, offset fault_action, 0)
    SYSCALL(13, 14, offset timer_action, 0)
    cmp qword ptr [rsp], 2
    je next_round
    SYSCALL(38, 0, offset timer, 0)
    jmp next_round

// Each wait in a round is longer than the last, so that the round ends however slow a signal is under the recorder.
// The handler also wrecks the registers that a translator would borrow.
timer_handler:
    mov rax, [microseconds]
    shr eax, 3
    add [microseconds], rax
    SYSCALL(38, 0, offset timer, 0)
    .irp register, rax, rcx, rdx, r10, r11
    or \register, -1
    .endr
    SIGRETURN

fault_handler:
    jmp [on_fault]

failed:
    SYSCALL(60, 1, 0, 0)

next_round:
    mov esp, offset top
    mov qword ptr [microseconds], FIRST_WAIT
    sub qword ptr [rounds_left], 1
    jae 1f
    SYSCALL(60, 0, 0, 0)
1:
