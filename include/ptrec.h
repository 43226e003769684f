/* Marks the parts of a run that ptrec records.
 *
 *     PTREC_START();
 *     work();
 *     PTREC_STOP();
 *
 * A mark is one `nop` and a note in the file, so it costs nothing without ptrec, and it survives `strip`.
 * Marks act on all threads, and may enclose several parts of a run.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef PTREC_H
#define PTREC_H

#if defined(__linux__) && defined(__x86_64__) && defined(__GNUC__)
#define PTREC_MARK_(type)                                \
    __asm__ __volatile__("990: nop\n"                    \
                         ".pushsection .note.ptrec, \"?\", \"note\"\n" \
                         ".balign 4\n"                   \
                         ".4byte 6, 8, " #type "\n"      \
                         ".asciz \"ptrec\"\n"            \
                         ".balign 4\n"                   \
                         ".8byte 990b\n"                 \
                         ".popsection" : : : "memory")
#else
#define PTREC_MARK_(type) ((void)0)
#endif

#define PTREC_START() PTREC_MARK_(1)
#define PTREC_STOP() PTREC_MARK_(2)

#endif
