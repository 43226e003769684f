// The routines of runtime.rs. They are data here, run only in traced processes, and leave the flags alone.

// Places, numbered as in PLACES.
.set .Llast_exit, 0
.set .Lin_r10, 1
.set .Lentering, 2
.set .Lrestarting, 3
.set .Lin_slot, 4
.set .Lbefore_syscall, 5
.set .Lreturning, 6
.set .Lafter_syscall, 7
.set .Lafter_sigreturn, 8

// Sets of spilled registers.
.set .Llog, 1 << 16
.set .Lusual, 1 << 11
.set .Lwith_rcx, .Lusual + (1 << 1)
.set .Lscratch, .Lwith_rcx + (1 << 10)
.set .Ltiming, .Lscratch + (1 << 0) + (1 << 2)
.set .Lasking, .Ltiming + (1 << 6) + (1 << 7) + (1 << 9) + .Llog

// From here on, the program's state is this.
.macro ptrec_point place, spilled
.Lpoint\@:
    .pushsection .rodata.ptrec_runtime_points, "a"
    .long .Lpoint\@ - ptrec_runtime_code, \place, \spilled
    .popsection
.endm

.macro ptrec_if_rcx_zero label
    jrcxz .Lzero\@
    jmp .Lnot_zero\@
.Lzero\@:
    jmp \label
.Lnot_zero\@:
.endm

// Stores the time at an address that does not depend on RAX or RDX.
.macro ptrec_time place, base, offset
    mov gs:[{rax}], rax
    mov gs:[{rdx}], rdx
    ptrec_point \place, .Ltiming
    rdtsc
    mov [\base + \offset], eax
    mov [\base + \offset + 4], edx
    mov rax, gs:[{rax}]
    mov rdx, gs:[{rdx}]
    ptrec_point \place, .Lscratch
.endm

// Rings for the supervisor and waits for its answer. RCX and R10 are spilled, and lost.
.macro ptrec_ask place, request
    mov gs:[{rax}], rax
    mov gs:[{rdx}], rdx
    mov gs:[{rsi}], rsi
    mov gs:[{rdi}], rdi
    mov gs:[{r9}], r9
    mov gs:[{log}], r11
    ptrec_point \place, .Lasking
    mov r9, gs:[{password}]
    mov dword ptr gs:[{asleep}], 0
    mov dword ptr gs:[{request}], \request
    mov rdi, gs:[{flag}]
    mov byte ptr [rdi], 1
    mov rdi, gs:[{bell}]
    mov ecx, {bell_rung}
    xchg [rdi], ecx
    lea ecx, [rcx - {bell_asleep}]
    jrcxz .Lwake\@
    jmp .Lrung\@
.Lwake\@:
    mov eax, {futex}
    mov esi, {futex_wake}
    mov edx, 1
    syscall
.Lrung\@:
    mov edx, gs:[{spins}]
.Lspin\@:
    mov ecx, gs:[{request}]
    jrcxz .Lanswered\@
    mov ecx, edx
    jrcxz .Lsleep\@
    lea edx, [rdx - 1]
    pause
    jmp .Lspin\@
.Lsleep\@:
    mov ecx, 1
    xchg gs:[{asleep}], ecx
    mov eax, {futex}
    mov rdi, gs:[{area}]
    lea rdi, [rdi + {request}]
    mov esi, {futex_wait}
    mov edx, \request
    mov r10d, 0
    syscall
    mov edx, 0
    jmp .Lspin\@
.Lanswered\@:
    mov rax, gs:[{rax}]
    mov rdx, gs:[{rdx}]
    mov rsi, gs:[{rsi}]
    mov rdi, gs:[{rdi}]
    mov r9, gs:[{r9}]
    mov r11, gs:[{log}]
    ptrec_point \place, .Lscratch
.endm

.macro ptrec_go_to_answer
    mov rcx, gs:[{rcx}]
    mov r10, gs:[{r10}]
    jmp qword ptr gs:[{answer}]
.endm

// With all scratch registers spilled, completes a syscall's record.
.macro ptrec_finish_record place
    ptrec_point \place, (.Lscratch+.Llog)
    mov dword ptr gs:[{syscall_state}], {outside}
    mov r11, gs:[{log}]
    mov [r11 + {record_result}], rax
    ptrec_time \place, r11, {record_ended}
.endm

.pushsection .rodata.ptrec_runtime_points, "a"
.balign 4
.globl ptrec_runtime_points
.hidden ptrec_runtime_points
ptrec_runtime_points:
.popsection

.pushsection .rodata.ptrec_runtime_code, "a"
.globl ptrec_runtime_code
.hidden ptrec_runtime_code
ptrec_runtime_code:

.Ldirect_miss:
    ptrec_point .Llast_exit, .Lusual
    mov gs:[{rcx}], rcx
    mov gs:[{r10}], r10
    ptrec_ask .Llast_exit, {ask_direct}
    ptrec_go_to_answer

.Lindirect_miss:
    ptrec_point .Lin_r10, .Lscratch
    mov gs:[{target}], r10
    ptrec_ask .Lin_slot, {ask_indirect}
    ptrec_go_to_answer

// To restart a syscall, the kernel steps two bytes back from where the supervisor has put the thread.
.Lrestarted:
    ptrec_point .Lrestarting, .Lscratch
    lea r10, [r10 - 2]
    ptrec_point .Lin_r10, .Lscratch
    jmp .Lenter
    ptrec_point .Lrestarting, .Lscratch
    .byte 0xeb, .Lrestarted - .Lenter
.Lenter:
    ptrec_point .Lentering, .Lscratch
    mov dword ptr gs:[{parked}], 0
    ptrec_point .Lin_r10, .Lscratch
.Llook_up:
    mov rcx, gs:[{table}]
    mov cx, r10w
    jmp qword ptr [8 * rcx]

.Lcheck_limit:
    mov rcx, gs:[{minus_limit}]
    lea ecx, [rcx + r11]
    bswap ecx
    movzx ecx, cl
    jrcxz .Lnext_chunk
    jmp .Llook_up

.Lnext_chunk:
    mov gs:[{target}], r10
    mov rcx, gs:[{chunk}]
    ptrec_time .Lin_slot, rcx, {chunk_time}
    mov [rcx + {chunk_end}], r11
.Lawait_room:
    mov r10, gs:[{chunk}]
    mov r10, [r10 + {chunk_next}]
    mov rcx, [r10 + {chunk_end}]
    ptrec_if_rcx_zero .Lhas_room
    ptrec_ask .Lin_slot, {ask_room}
    jmp .Lawait_room
.Lhas_room:
    mov gs:[{chunk}], r10
    mov r11, [r10 + {chunk_start}]
    mov rcx, [r10 + {chunk_minus_limit}]
    mov gs:[{minus_limit}], rcx
    mov r10, gs:[{target}]
    jmp .Llook_up

.Lsyscall:
    ptrec_point .Lbefore_syscall, .Lwith_rcx
    mov gs:[{r10}], r10
    mov dword ptr [r11], {record_mark}
    mov [r11 + {record_number}], eax
    mov rcx, gs:[{target}]
    mov [r11 + {record_next}], rcx
    mov [r11 + {record_arguments}], rdi
    mov [r11 + {record_arguments} + 8], rsi
    mov [r11 + {record_arguments} + 16], rdx
    mov [r11 + {record_arguments} + 24], r10
    mov [r11 + {record_arguments} + 32], r8
    mov [r11 + {record_arguments} + 40], r9
    ptrec_time .Lbefore_syscall, r11, {record_began}
    mov gs:[{log}], r11
    ptrec_point .Lbefore_syscall, (.Lscratch+.Llog)
    mov rcx, gs:[{classes}]
    mov cx, ax
    movzx ecx, byte ptr [rcx]
    mov gs:[{class}], ecx
    lea ecx, [rcx - {class_stepped}]
    ptrec_if_rcx_zero .Lhand_back
    lea ecx, [rcx + {class_stepped} - {class_sigreturn}]
    jrcxz .Lredirect_sigreturn
    lea ecx, [rcx + {class_sigreturn} - {class_open}]
    jrcxz .Lopen
    lea ecx, [rcx + {class_open} - {class_open_at}]
    jrcxz .Lopen_at
    jmp .Lrun_syscall
.Lopen:
    mov ecx, esi
    jmp .Lclassify_open
.Lopen_at:
    mov ecx, edx
.Lclassify_open:
    // The flags' lowest two bits are zero for O_RDONLY. Multiplying by 64 leaves only those in the low byte.
    lea ecx, [8 * rcx]
    lea ecx, [8 * rcx]
    movzx ecx, cl
    mov dword ptr gs:[{class}], {class_ordinary}
    jrcxz .Lrun_syscall
    mov dword ptr gs:[{class}], {class_reported}
    jmp .Lrun_syscall
.Lredirect_sigreturn:
    mov rcx, [rsp + {frame_rip}]
    mov gs:[{resumed}], rcx
    lea rcx, [rip + .Lsigreturn_landing]
    mov [rsp + {frame_rip}], rcx
.Lrun_syscall:
    mov ecx, {inside}
    xchg gs:[{syscall_state}], ecx
    lea ecx, [rcx - {held_back}]
    ptrec_if_rcx_zero .Lhand_back
    syscall
    ptrec_point .Lreturning, .Llog
    mov gs:[{r11}], r11
    ptrec_point .Lafter_syscall, (.Lusual+.Llog)
    mov rcx, gs:[{target}]
    mov gs:[{rcx}], rcx
    ptrec_finish_record .Lafter_syscall
    mov ecx, gs:[{class}]
    lea ecx, [rcx - {class_reported}]
    ptrec_if_rcx_zero .Lreport
.Lcommit_syscall:
    mov r10, gs:[{target}]
    lea r11, [r11 + {record_bytes}]
    ptrec_point .Lin_r10, .Lscratch
    jmp .Lcheck_limit

.Lreport:
    ptrec_point .Lafter_syscall, .Lscratch
    ptrec_ask .Lafter_syscall, {ask_report}
    jmp .Lcommit_syscall

.Lhand_back:
    ptrec_point .Lbefore_syscall, .Lscratch
    ptrec_ask .Lbefore_syscall, {ask_step}
    jmp .Lhand_back

.Lsigreturn_landing:
    ptrec_point .Lafter_sigreturn, .Llog
    mov gs:[{rcx}], rcx
    mov gs:[{r10}], r10
    mov gs:[{r11}], r11
    ptrec_finish_record .Lafter_sigreturn
    mov r10, gs:[{resumed}]
    lea r11, [r11 + {record_bytes}]
    ptrec_point .Lin_r10, .Lscratch
    jmp .Lcheck_limit
.Lcode_end:
.popsection

.pushsection .rodata.ptrec_runtime_points, "a"
.Lpoints_end:
.globl ptrec_runtime_index
.hidden ptrec_runtime_index
ptrec_runtime_index:
    .long .Lcode_end - ptrec_runtime_code
    .long (.Lpoints_end - ptrec_runtime_points) / 12
    .irp routine, .Ldirect_miss, .Lindirect_miss, .Lnext_chunk, .Lsyscall, .Lenter
    .long \routine - ptrec_runtime_code
    .endr
.popsection
