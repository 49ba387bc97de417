/* AMX's eight registers, each a matrix of up to AMX_ROWS vectors, and its products.

   As with VNNI, the instructions are assembly because this build also runs on CPUs without them.
   A register is named by a literal number. */
#pragma once

#include "bf16.h"

#define WITH_AMX (LANES == 16)
#define AMX_ROWS 16

/* The registers' sizes, which each thread sets for itself. Palette 0 says that none is in use. */
typedef struct {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} amx_shapes;

#if defined(__AVX512F__) && defined(__linux__) && defined(RECENT_ASSEMBLER)
#define NATIVE_AMX

/* The registers before `first_right` get `rows` rows, and the others all. Returns the shapes that
   `amx_end` must put back, since a library such as llama.cpp sets its own only once. */
INLINE amx_shapes amx_begin(int rows, int first_right) {
    amx_shapes before, shapes = {.palette = 1};
    __asm__ volatile("sttilecfg %0" : "=m"(before));
    for (int number = 0; number < 8; number++) {
        shapes.row_bytes[number] = sizeof(vec);
        shapes.rows[number] = number < first_right ? rows : AMX_ROWS;
    }
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
    return before;
}

INLINE void amx_end(amx_shapes before) {
    if (before.palette)
        __asm__ volatile("ldtilecfg %0" : : "m"(before));
    else
        __asm__ volatile("tilerelease");
}

/* The rows lie `stride` words apart. */
#define AMX_MEMORY(instruction, address, stride) \
    __asm__ volatile(instruction : : "r"(address), "r"((count_t)(stride)) : "memory")
#define AMX_LOAD(to, from, stride) AMX_MEMORY("tileloadd (%0,%1,4), %%tmm" #to, from, stride)
/* For what is read once, and should not push the rest out of the first-level cache. */
#define AMX_STREAM(to, from, stride) AMX_MEMORY("tileloaddt1 (%0,%1,4), %%tmm" #to, from, stride)
#define AMX_STORE(to, stride, from) AMX_MEMORY("tilestored %%tmm" #from ", (%0,%1,4)", to, stride)
#define AMX_ZERO(to) __asm__ volatile("tilezero %tmm" #to)
/* `sum` gains left . right. The kind is bf16ps for pairs of bfloat16. For fours of bytes it is
   bssd, bsud, busd or buud, which say whether each factor is signed or unsigned. */
#define AMX_MULTIPLY_ADD(kind, sum, left, right) \
    __asm__ volatile("tdp" #kind " %tmm" #right ", %tmm" #left ", %tmm" #sum)

#elif WITH_AMX
/* The same, slowly, so that the logic around it can be tested on any CPU. */
typedef struct {
    count_t rows;
    vec values[AMX_ROWS];
} amx_register;

extern _Thread_local amx_register amx_registers[8];

INLINE amx_shapes amx_begin(int rows, int first_right) {
    for (int number = 0; number < 8; number++)
        amx_registers[number].rows = number < first_right ? rows : AMX_ROWS;
    return (amx_shapes){0};
}

INLINE void amx_end(amx_shapes before) { amx_begin(0, 8); }

#define FOR_AMX_ROWS(number) for (count_t line = 0; line < amx_registers[number].rows; line++)
#define AMX_LOAD(to, from, stride) \
    FOR_AMX_ROWS(to) amx_registers[to].values[line] = load((from) + line * (stride))
#define AMX_STREAM AMX_LOAD
#define AMX_STORE(to, stride, from) \
    FOR_AMX_ROWS(from) store((float *)(to) + line * (stride), amx_registers[from].values[line])
#define AMX_ZERO(to) FOR_AMX_ROWS(to) amx_registers[to].values[line] = splat(0)
#define AMX_MULTIPLY_ADD(kind, sum, left, right)                                       \
    FOR_AMX_ROWS(sum) for (int cell = 0; cell < LANES; cell++)                         \
        amx_registers[sum].values[line] =                                              \
            add_##kind(amx_registers[sum].values[line],                                \
                       (vec)(((uvec)amx_registers[left].values[line])[cell] + (uvec){0}), \
                       amx_registers[right].values[cell])

INLINE uvec byte_of(vec cells, int byte, int is_signed) {
    uvec on_top = (uvec)cells << (24 - 8 * byte);
    return is_signed ? (uvec)((ivec)on_top >> 24) : on_top >> 24;
}

static inline vec add_byte_products(vec sum, vec a, int a_is_signed, vec b, int b_is_signed) {
    for (int byte = 0; byte < 4; byte++)
        sum = (vec)((uvec)sum + byte_of(a, byte, a_is_signed) * byte_of(b, byte, b_is_signed));
    return sum;
}

#define add_bf16ps add_pair_products
#define add_bssd(sum, a, b) add_byte_products(sum, a, 1, b, 1)
#define add_bsud(sum, a, b) add_byte_products(sum, a, 1, b, 0)
#define add_busd(sum, a, b) add_byte_products(sum, a, 0, b, 1)
#define add_buud(sum, a, b) add_byte_products(sum, a, 0, b, 0)
#endif
