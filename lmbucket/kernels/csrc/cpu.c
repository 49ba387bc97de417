/* What this CPU can run. */
#include "formats.h"

#ifdef __x86_64__
#include <cpuid.h>
#define HAS(feature) !!__builtin_cpu_supports(feature)
#else
#define HAS(feature) 0
#endif

#ifdef NATIVE_AMX
#include <sys/syscall.h>
#include <unistd.h>
#endif

/* These are asked of the CPU itself, because older compilers do not know their names. */
enum { EAX, EBX, ECX, EDX };
typedef struct {
    unsigned leaf, subleaf, answer, bit;
} feature;

static const feature F16C = {1, 0, ECX, 29}, AVX512_VNNI = {7, 0, ECX, 11};
static const feature AVX_VNNI = {7, 1, EAX, 4}, AVX512_BF16 = {7, 1, EAX, 5};

static int cpu_has(feature wanted) {
#ifdef __x86_64__
    unsigned answers[4];
    return __get_cpuid_count(wanted.leaf, wanted.subleaf, &answers[EAX], &answers[EBX],
                             &answers[ECX], &answers[EDX]) &&
           answers[wanted.answer] >> wanted.bit & 1;
#else
    return 0;
#endif
}

count_t runs_portable(void) { return 1; }
count_t runs_avx2(void) { return HAS("avx2") && HAS("fma") && cpu_has(F16C); }
count_t runs_avx512(void) { return HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq"); }

count_t cpu_has_bf16(void) { return runs_avx512() && cpu_has(AVX512_BF16); }
int cpu_has_vnni(void) { return cpu_has(LANES == 16 ? AVX512_VNNI : AVX_VNNI); }

count_t runs_bf16(void) {
#ifdef NATIVE_BF16
    return cpu_has_bf16();
#else
    return 0;
#endif
}

count_t runs_amx(void) {
#ifdef NATIVE_AMX
    const feature amx_bf16 = {7, 0, EDX, 22}, amx_int8 = {7, 0, EDX, 25};
    if (!cpu_has(amx_bf16) || !cpu_has(amx_int8) || !cpu_has_bf16() || !cpu_has_vnni()) return 0;
    /* Linux gives the registers only to a process that asks, as they enlarge a signal's frame. */
    const int request_permission = 0x1023, tile_data = 18;
    return syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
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
