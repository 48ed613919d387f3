/* The library for any CPU. avx2.c is the same code with wider vectors.

   Each exported loop gives the bits of a NumPy function, which its comment names. calls.py is the
   only caller. It passes arrays that are aligned, have no gaps and are long enough, and results
   that overlap no operand. A loop that returns false has declined, and NumPy then does the work. */

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "common.h"
#include "footprint.h"
#include "lanewise.h"
#include "loads.h"
#include "sfu.h"
#include "tensor.h"

#define QUOTED(word) #word
#define TEXT_OF(macro) QUOTED(macro)

/* A digest of these files, by which a library that is out of date is known. */
EXPORTED const char sources[] = TEXT_OF(SOURCES);

/* Whether this CPU can run the library from avx2.c, which also needs F16C and FMA. */
EXPORTED bool has_avx2(void) {
#ifdef __x86_64__
    unsigned unused, features = 0;
    __get_cpuid(1, &unused, &unused, &features, &unused);
    return (features & bit_F16C) && (features & bit_FMA) && __builtin_cpu_supports("avx2");
#else
    return false;
#endif
}
