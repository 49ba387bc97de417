/* What this CPU can run. */
#include "bf16.h"

#ifdef __x86_64__
#include <cpuid.h>
#define HAS(feature) !!__builtin_cpu_supports(feature)
#else
#define HAS(feature) 0
#endif

/* This and bf16 are asked of the CPU itself, because older compilers do not know their names. */
static int cpu_has_f16c(void) {
#ifdef __x86_64__
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
#else
    return 0;
#endif
}

count_t runs_portable(void) { return 1; }
count_t runs_avx2(void) { return HAS("avx2") && HAS("fma") && cpu_has_f16c(); }
count_t runs_avx512(void) { return HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq"); }

count_t cpu_has_bf16(void) {
#ifdef __x86_64__
    unsigned eax, ebx, ecx, edx;
    return runs_avx512() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 5 & 1);
#else
    return 0;
#endif
}

const char *compiler(void) {
#ifdef __clang__
    return "clang " __clang_version__;
#else
    return "gcc " __VERSION__;
#endif
}

count_t runs_bf16(void) {
#ifdef NATIVE_BF16
    return cpu_has_bf16();
#else
    return 0;
#endif
}
