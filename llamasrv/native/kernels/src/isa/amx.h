// Intel's AMX: eight tile registers of 16 rows × 64 bytes, and their bfloat16 matrix product. It adds to avx512.h.
//
// In assembly, because GCC's intrinsics do not tell the compiler which memory they read and write.

#pragma once

#include <sys/syscall.h>
#include <unistd.h>

enum { TILE_ROWS = 16, TILE_ROW_BYTES = 64, TILE_BYTES = TILE_ROWS * TILE_ROW_BYTES };

#define TILE_ZERO(tile) __asm__ volatile("tilezero %%tmm" #tile ::)
#define TILE_LOAD(tile, from, stride) \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile : : "r"(from), "r"((size_t)(stride)) : "memory")
// For data that is read once, and should not displace other data from the L1 cache.
#define TILE_STREAM(tile, from, stride) \
    __asm__ volatile("tileloaddt1 (%0,%1,1), %%tmm" #tile : : "r"(from), "r"((size_t)(stride)) : "memory")
#define TILE_STORE(tile, to, stride) \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" : : "r"(to), "r"((size_t)(stride)) : "memory")
// c += a × b. A row of `a` is 32 values. Row k of `b` has values 2k and 2k + 1 of each of 16 columns.
#define TILE_DOT(c, a, b) __asm__ volatile("tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #c ::)

struct tile_config {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
};

// Asks Linux to let this process use the tiles, and returns whether it may.
static inline bool request_tiles(void) {
    enum { ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
    return syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0;
}

// Gives all tiles their full size, and saves the thread's configuration: ggml sets its own only once for each thread.
static inline void configure_tiles(struct tile_config *saved) {
    static const struct tile_config full = {
        .palette = 1, .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64}, .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ volatile("sttilecfg %0" : "=m"(*saved));
    __asm__ volatile("ldtilecfg %0" : : "m"(full));
}

static inline void restore_tiles(const struct tile_config *saved) { __asm__ volatile("ldtilecfg %0" : : "m"(*saved)); }

// Stores 32 floats as bfloat16, rounded to the nearest.
static inline void store_bf16(void *to, vfloat first, vfloat second) {
    _mm512_store_si512(to, (__m512i)_mm512_cvtne2ps_pbh(second, first));
}

// Returns the two floats of each lane as a pair of bfloat16, rounded to the nearest.
static inline vuint pair_bf16(vfloat low, vfloat high) {
    __m512i upper_halves = _mm512_set4_epi32(0x0F0E, 0x0B0A, 0x0706, 0x0302);
    __m512i rounded_low = (__m512i)((vuint)low + 0x8000), rounded_high = (__m512i)((vuint)high + 0x8000);
    return (vuint)_mm512_mask_shuffle_epi8(rounded_high, 0x3333333333333333, rounded_low, upper_halves);
}

// Returns BYTE_BIAS plus byte `index` of each lane. It takes one instruction, which puts the byte into the mantissa.
enum { BYTE_BIAS = 32768 };
ALWAYS_INLINE vfloat biased_byte(vuint bytes, int index) {
    __m512i order = _mm512_set4_epi32((12 + index) << 8, (8 + index) << 8, (4 + index) << 8, index << 8);
    __m512i bias = (__m512i)_mm512_set1_ps(BYTE_BIAS);
    return (vfloat)_mm512_mask_shuffle_epi8(bias, 0x2222222222222222, (__m512i)bytes, order);
}
