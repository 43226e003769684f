# A cache-timing probe that runs 1,000 times across calls, among many look-alikes without the flush.
        .globl  _start
_start: mov     $1000, %ebx
.Lround:
        call    probe
        mov     $2000, %r12d
.Lnoise:
        call    look_alike
        dec     %r12d
        jnz     .Lnoise
        dec     %ebx
        jnz     .Lround
        mov     $60, %eax
        xor     %edi, %edi
        syscall

probe:  rdtsc
        call    flush
        lfence
        rdtscp
        ret

flush:  clflush (%rsp)
        ret

look_alike:
        test    $255, %r12b
        jnz     .Ldone
        rdtsc
        mov     (%rsp), %rax
        rdtsc
.Ldone: ret
