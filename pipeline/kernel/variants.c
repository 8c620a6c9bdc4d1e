// The two inner loops, for each instruction set: copying bytes while summing their CRC32C, and scaling them.
#include <string.h>

#include "kernel.h"

#define POLYNOMIAL 0x82F63B78u  // CRC32C's, with its bits reversed
#define PREFETCH_DISTANCE 1024

static uint32_t byte_sums[8][256];  // the CRC of a byte that is followed by 0 to 7 zero bytes

static uint32_t times_x(uint32_t remainder, int power) {
    while (power--) remainder = (remainder >> 1) ^ (remainder & 1 ? POLYNOMIAL : 0);
    return remainder;
}

static inline uint32_t portable_byte(uint32_t crc, uint8_t byte) { return byte_sums[0][(crc ^ byte) & 255] ^ crc >> 8; }

static inline uint32_t portable_word(uint32_t crc, uint64_t word) {
    uint32_t sum = 0;
    for (int i = 0; i < 8; i++) sum ^= byte_sums[7 - i][(word ^ crc) >> 8 * i & 255];
    return sum;
}

// The bytes that are summed are the bytes that are stored, even if the file changes meanwhile.
#define COPY_BY_WORDS(sum_word, sum_byte)                 \
    for (; size >= 8; size -= 8, from += 8, to += 8) {    \
        uint64_t word;                                    \
        memcpy(&word, from, 8);                           \
        memcpy(to, &word, 8);                             \
        crc = (uint32_t)sum_word(crc, word);              \
    }                                                     \
    while (size--) crc = sum_byte(crc, *to++ = *from++);  \
    return crc

static uint32_t copy_portable(uint32_t crc, uint8_t *to, const uint8_t *from, size_t size, bool stream) {
    COPY_BY_WORDS(portable_word, portable_byte);
}

// Scales `count` values that begin at entry `k` of the scaling, and do not pass its end.
static inline void scale_some(const Scaling *restrict by, size_t k, float *restrict to, const uint8_t *restrict from,
                              size_t count) {
    for (size_t i = 0; i < count; i++, k++) {
        float y = (from[i] - by->coarse[k] - by->fine[k]) / by->scale[k] + by->shift[k];
        y = y > by->low[k] ? y : by->low[k];
        to[i] = y < by->high[k] ? y : by->high[k];
    }
}

static void scale_portable(const Scaling *by, float *to, const uint8_t *from, size_t count, bool stream) {
    size_t i = 0;
    for (; i + PERIOD <= count; i += PERIOD) scale_some(by, 0, to + i, from + i, PERIOD);
    scale_some(by, 0, to + i, from + i, count - i);
}

static const Variant PORTABLE = {"portable", copy_portable, scale_portable, &PORTABLE_PIXELS};

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

#define STRIDE 128  // the bytes that one turn of a folding loop takes

// Carry-less multiplying a 16-byte lane's halves by these moves it STRIDE bytes on, and keeps its CRC.
static uint64_t fold_low, fold_high;

__attribute__((target("sse4.2")))
static uint32_t copy_sse42(uint32_t crc, uint8_t *to, const uint8_t *from, size_t size, bool stream) {
    COPY_BY_WORDS(_mm_crc32_u64, _mm_crc32_u8);
}

// One loop for both register widths. What is left in the registers at the end has the CRC of all that went through.
#define COPY_BY_FOLDING(Vector, store_past_caches, multiply)                                     \
    enum { LANES = STRIDE / sizeof(Vector) };                                                    \
    size_t head = -(uintptr_t)to % 64;                                                           \
    if (size < head + 2 * STRIDE) return copy_sse42(crc, to, from, size, false);                 \
    Vector sums[LANES] = {0}, factors, carried = {copy_sse42(crc, to, from, head, false)};       \
    for (size_t i = 0; i < sizeof(Vector) / 8; i++) factors[i] = i % 2 ? fold_high : fold_low;   \
    for (to += head, from += head, size -= head; size >= STRIDE; size -= STRIDE) {               \
        __builtin_prefetch((void *)((uintptr_t)from + PREFETCH_DISTANCE));                       \
        __builtin_prefetch((void *)((uintptr_t)from + PREFETCH_DISTANCE + 64));                  \
        _Pragma("GCC unroll 8") for (int i = 0; i < LANES; i++) {                                \
            Vector data;                                                                         \
            memcpy(&data, from, sizeof data);                                                    \
            if (stream) store_past_caches((Vector *)to, data);                                   \
            else *(Vector *)to = data;                                                           \
            sums[i] = multiply(sums[i], factors, 0x00) ^ multiply(sums[i], factors, 0x11) ^ data; \
            from += sizeof data, to += sizeof data;                                              \
        }                                                                                        \
        sums[0] ^= carried;                                                                      \
        carried ^= carried;                                                                      \
    }                                                                                            \
    uint64_t words[STRIDE / 8];                                                                  \
    _Pragma("GCC unroll 8") for (int i = 0; i < LANES; i++)                                      \
        memcpy(words + i * sizeof(Vector) / 8, &(Vector[]){sums[i]}, sizeof(Vector));            \
    crc = 0;                                                                                     \
    for (int i = 0; i < STRIDE / 8; i++) crc = (uint32_t)_mm_crc32_u64(crc, words[i]);           \
    return copy_sse42(crc, to, from, size, false)

__attribute__((target("avx2,pclmul")))
static uint32_t copy_pclmul(uint32_t crc, uint8_t *to, const uint8_t *from, size_t size, bool stream) {
    COPY_BY_FOLDING(__m128i, _mm_stream_si128, _mm_clmulepi64_si128);
}

__attribute__((target("avx2,pclmul,vpclmulqdq")))
static uint32_t copy_vpclmul(uint32_t crc, uint8_t *to, const uint8_t *from, size_t size, bool stream) {
    COPY_BY_FOLDING(__m256i, _mm256_stream_si256, _mm256_clmulepi64_epi128);
}

__attribute__((target("avx2")))
static void scale_avx2(const Scaling *by, float *to, const uint8_t *from, size_t count, bool stream) {
    size_t head = -(uintptr_t)to % 32 / sizeof(float), i = head < count ? head : count, k = i;
    scale_some(by, 0, to, from, i);
    for (; i + 8 <= count; i += 8, k = k + 8 < PERIOD ? k + 8 : k + 8 - PERIOD) {
        __m256 y = _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(from + i)));
        y = y - _mm256_loadu_ps(by->coarse + k) - _mm256_loadu_ps(by->fine + k);
        y = y / _mm256_loadu_ps(by->scale + k) + _mm256_loadu_ps(by->shift + k);
        y = _mm256_min_ps(_mm256_max_ps(y, _mm256_loadu_ps(by->low + k)), _mm256_loadu_ps(by->high + k));
        if (stream) _mm256_stream_ps(to + i, y);
        else _mm256_store_ps(to + i, y);
    }
    scale_some(by, k, to + i, from + i, count - i);
}

static const Variant VPCLMUL = {"vpclmul", copy_vpclmul, scale_avx2, &AVX2_PIXELS};
static const Variant PCLMUL = {"pclmul", copy_pclmul, scale_avx2, &AVX2_PIXELS};
static const Variant SSE42 = {"sse4.2", copy_sse42, scale_portable, &PORTABLE_PIXELS};

static const Variant **add_native_variants(const Variant **list) {
    fold_low = times_x(1u << 31, 8 * STRIDE + 31);
    fold_high = times_x(1u << 31, 8 * STRIDE - 33);
    unsigned unused, features = 0;
    __get_cpuid_count(7, 0, &unused, &unused, &features, &unused);
    bool multiplies = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("pclmul");
    if (multiplies && (features & bit_VPCLMULQDQ)) *list++ = &VPCLMUL;
    if (multiplies) *list++ = &PCLMUL;
    if (__builtin_cpu_supports("sse4.2")) *list++ = &SSE42;
    return list;
}

void finish_streaming(void) { _mm_sfence(); }

#elif defined(__aarch64__)
#if defined(__linux__)
#include <sys/auxv.h>
#define HAS_CRC (getauxval(AT_HWCAP) & HWCAP_CRC32)
#else
#define HAS_CRC true  // all Apple silicon has it
#endif
#if defined(__clang__)
#define WITH_CRC __attribute__((target("crc")))
#define ARM_WORD __builtin_arm_crc32cd
#define ARM_BYTE __builtin_arm_crc32cb
#else
#define WITH_CRC __attribute__((target("+crc")))
#define ARM_WORD __builtin_aarch64_crc32cx
#define ARM_BYTE __builtin_aarch64_crc32cb
#endif

WITH_CRC static uint32_t copy_armv8(uint32_t crc, uint8_t *to, const uint8_t *from, size_t size, bool stream) {
    COPY_BY_WORDS(ARM_WORD, ARM_BYTE);
}

static const Variant ARMV8 = {"armv8", copy_armv8, scale_portable, &PORTABLE_PIXELS};

static const Variant **add_native_variants(const Variant **list) {
    if (HAS_CRC) *list++ = &ARMV8;
    return list;
}

void finish_streaming(void) {}

#else
static const Variant **add_native_variants(const Variant **list) { return list; }
void finish_streaming(void) {}
#endif

const Variant *const *find_variants(void) {
    static const Variant *list[5];
    for (int zeros = 0; zeros < 8; zeros++)
        for (uint32_t byte = 0; byte < 256; byte++) byte_sums[zeros][byte] = times_x(byte, 8 * (zeros + 1));
    *add_native_variants(list) = &PORTABLE;
    return list;
}
