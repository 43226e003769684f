# Runs AVX2, and encodings that older CPUs accept. Its AVX-512 path is never taken.
        .globl  _start
        .type   _start, @function
_start: endbr64
        tzcnt   %esp, %eax
        call    with_avx2
        test    %rsp, %rsp
        jnz     1f
        vpaddd  %zmm0, %zmm1, %zmm2
1:      mov     $60, %eax
        xor     %edi, %edi
        syscall
        .size   _start, . - _start

        .type   with_avx2, @function
with_avx2:
        vpaddd  %ymm0, %ymm1, %ymm2
        ret
        .size   with_avx2, . - with_avx2
