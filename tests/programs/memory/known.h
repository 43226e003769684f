// For programs whose accesses are known by construction: from Intel's manual, and the rules in docs/recording.md.
//
// What follows an instruction on its line says which accesses it has, in order. An instruction with nothing after it has
// none. The section `.expected` gets six words for each: the instruction's end, the kind, the address, the size, the size of
// an element, and marks.
#include "rounds.h"

#define EXPECT(kind, address, bytes, element, marks) \
    ; 9999: .pushsection .expected, "a"; .quad 9999b, kind, address, bytes, element, marks; .popsection
#define DESCENDING 1
#define INEXACT 2

#define READS(address, bytes) EXPECT(0, address, bytes, bytes, 0)
#define WRITES(address, bytes) EXPECT(1, address, bytes, bytes, 0)
#define CHANGES(address, bytes) READS(address, bytes) WRITES(address, bytes)
#define PREFETCHES(address) EXPECT(2, address, 1, 1, 0)
#define FLUSHES(address) EXPECT(3, address, 1, 1, 0)
// Several elements as one access. The address is that of the lowest.
#define READS_UP(address, count, element) EXPECT(0, address, (count) * element, element, 0)
#define WRITES_UP(address, count, element) EXPECT(1, address, (count) * element, element, 0)
#define READS_DOWN(address, count, element) EXPECT(0, address, (count) * element, element, DESCENDING)
#define WRITES_DOWN(address, count, element) EXPECT(1, address, (count) * element, element, DESCENDING)
// An inexact access, which must cover these bytes and may have more.
#define MAY_READ(address, bytes) EXPECT(0, address, bytes, 0, INEXACT)
#define MAY_WRITE(address, bytes) EXPECT(1, address, bytes, 0, INEXACT)
// What follows is for the next time that the instruction retires in this round.
#define NEXT_TIME EXPECT(4, 0, 0, 0, 0)
// Its addresses are the kernel's choice.
#define UNCHECKED EXPECT(5, 0, 0, 0, 0)
// It is reached, and never retires.
#define NEVER_RETIRES EXPECT(6, 0, 0, 0, 0)

.bss
.balign 4096
area: .skip 65536
.text
