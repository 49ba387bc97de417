/* What this CPU can run. */
#include "amx.h"

#ifdef NATIVE_AMX
#include <sys/syscall.h>
#include <unistd.h>
#endif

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

count_t runs_amx(void) {
#ifdef NATIVE_AMX
    const unsigned bf16_tile_and_int8 = 1 << 22 | 1 << 24 | 1 << 25;
    unsigned eax, ebx, ecx, edx;
    if (!cpu_has_bf16() || !HAS("avx512vnni") || !__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) ||
        (edx & bf16_tile_and_int8) != bf16_tile_and_int8)
        return 0;
    /* Linux gives the registers only to a process that asks, since they enlarge a signal's frame. */
    const int request_permission = 0x1023, tile_data = 18;
    return syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
#else
    return 0;
#endif
}
