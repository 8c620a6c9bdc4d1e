// The loops over pixels. ops/frames/reference.py and store/codecs/video/colour.py do the same in NumPy, to the last bit.
#include <math.h>
#include <string.h>

#include "kernel.h"

#define INLINE static inline __attribute__((always_inline))
#define BLOCK 256  // values that are worked on at a time

INLINE void copy_items(uint8_t *restrict to, int64_t to_stride, const uint8_t *restrict from, int64_t from_stride,
                       int64_t count, int64_t size) {
    for (int64_t i = 0; i < count; i++)
        for (int64_t byte = 0; byte < size; byte++) to[i * to_stride + byte] = from[i * from_stride + byte];
}

// From three bytes a pixel to four, as the resizer takes them. The fourth keeps its value.
typedef void Spread(uint8_t *to, const uint8_t *from, int64_t count);

static void spread_pixels(uint8_t *to, const uint8_t *from, int64_t count) {
    for (int64_t x = 0; x < count; x++) memcpy(to + 4 * x, from + 3 * x, 3);
}

// The usual strides are spelled out, since a compiler makes vector code only of those that it knows.
INLINE void copy_line(uint8_t *to, const int64_t *to_strides, const uint8_t *from, const int64_t *from_strides,
                      int64_t width, int64_t channels, Spread *spread) {
    int64_t to_step = to_strides[0], from_step = from_strides[0];
    bool packed = to_strides[1] == 1 && from_strides[1] == 1;
    if (packed && to_step == channels && from_step == channels) memcpy(to, from, width * channels);
    else if (packed && channels == 3 && to_step == 3 && from_step == 4) copy_items(to, 3, from, 4, width, 3);
    else if (packed && channels == 3 && to_step == 4 && from_step == 3) spread(to, from, width);
    else if (packed && channels == 3)
        for (int64_t x = 0; x < width; x++) memcpy(to + x * to_step, from + x * from_step, 3);
    else
        for (int64_t c = 0; c < channels; c++) {
            uint8_t *plane = to + c * to_strides[1];
            if (to_step == 1 && from_step == 3) copy_items(plane, 1, from + c * from_strides[1], 3, width, 1);
            else copy_items(plane, to_step, from + c * from_strides[1], from_step, width, 1);
        }
}

INLINE void copy_frames(const Frames *to, const Frames *from, const int64_t shape[4], Spread *spread) {
    for (int64_t frame = 0; frame < shape[0]; frame++)
        for (int64_t y = 0; y < shape[1]; y++)
            copy_line(to->pixels + frame * to->strides[0] + y * to->strides[1], to->strides + 2,
                      from->pixels + frame * from->strides[0] + y * from->strides[1], from->strides + 2, shape[2],
                      shape[3], spread);
}

INLINE void add_weighted(uint32_t *restrict sums, const uint8_t *restrict from, uint32_t weight, int64_t count) {
    // A whole block is its own case, or GCC merges this loop with the one around it, and makes no vectors.
    if (count == BLOCK) for (int i = 0; i < BLOCK; i++) sums[i] += weight * from[i];
    else for (int64_t i = 0; i < count; i++) sums[i] += weight * from[i];
}

INLINE void blend_lines(const Blend *by, uint8_t *restrict to, const uint8_t *restrict from, int64_t line_bytes) {
    for (int64_t line = 0; line < by->lines; line++)
        for (int64_t x = 0; x < line_bytes; x += BLOCK) {
            int64_t count = line_bytes - x < BLOCK ? line_bytes - x : BLOCK;
            uint32_t sums[BLOCK] = {0};
            for (int64_t tap = 0; tap < by->taps; tap++) {
                Tap own = by->table[line * by->taps + tap];
                add_weighted(sums, from + own.line * line_bytes + x, own.weight, count);
            }
            for (int64_t i = 0; i < count; i++) to[line * line_bytes + x + i] = (sums[i] + (1 << 21)) >> 22;
        }
}

double mean_level(const uint8_t *from, size_t count) {
    uint64_t total = 0;
    size_t done = 0;
    for (; done + 256 <= count; done += 256) {
        uint16_t part = 0;  // narrow sums make wide vectors
        for (int i = 0; i < 256; i++) part += from[done + i];
        total += part;
    }
    while (done < count) total += from[done++];
    return count ? (double)total / count : 0;
}

// Rounds the product before the sum, as NumPy does and a fused instruction would not.
static double multiply_add(double a, double b, double c) {
    volatile double product = a * b;
    return product + c;
}

static void change_tones(double gain, double shift, uint8_t *restrict to, const uint8_t *restrict from, size_t size) {
    uint8_t tones[256];
    for (int level = 0; level < 256; level++) {
        double tone = multiply_add(level, gain, shift);
        tones[level] = (uint8_t)lrint(tone > 0 ? tone < 255 ? tone : 255 : 0);
    }
    for (size_t i = 0; i < size; i++) to[i] = tones[from[i]];
}

INLINE int16_t least(int16_t a, int16_t b) { return a < b ? a : b; }
INLINE int16_t most(int16_t a, int16_t b) { return a > b ? a : b; }

// As `change_tones`, to within a level, but in vectors. `gain` has 13 bits after the point, and `shift` 5.
INLINE int16_t toned(uint8_t level, uint16_t gain, int16_t shift) {
    int16_t thirty_seconds = (uint32_t)(uint16_t)(level << 8) * gain >> 16;
    return least(most((int16_t)(thirty_seconds + shift + 16) >> 5, 0), 255);
}

// Moves a channel away from the pixel's grey, by a factor with 13 bits after the point.
INLINE int16_t saturated(int16_t level, int16_t grey, int16_t factor) {
    int16_t eighths = (int16_t)((level - grey) * 64) * factor >> 16;
    return least(most(grey + ((int16_t)(eighths + 4) >> 3), 0), 255);
}

// A channel's share of the chroma, at a hue `offset` from its own. The circle of hues is 6 * chroma long.
INLINE int16_t share(int16_t offset, int16_t chroma) {
    int16_t distance = most(offset, -offset);
    distance = least(distance, 6 * chroma - distance);
    return least(most(2 * chroma - distance, 0), chroma);
}

INLINE void saturate(int16_t *restrict r, int16_t *restrict g, int16_t *restrict b, int16_t factor) {
    for (int i = 0; i < BLOCK; i++) {
        int16_t grey = (uint16_t)(77 * r[i] + 150 * g[i] + 29 * b[i] + 128) >> 8;
        r[i] = saturated(r[i], grey, factor), g[i] = saturated(g[i], grey, factor), b[i] = saturated(b[i], grey, factor);
    }
}

// Measuring hue in units of the pixel's chroma makes HSV's division needless.
INLINE void turn_hue(int16_t *restrict r, int16_t *restrict g, int16_t *restrict b, uint16_t turn) {
    for (int i = 0; i < BLOCK; i++) {
        int16_t high = most(r[i], most(g[i], b[i])), low = least(r[i], least(g[i], b[i])), chroma = high - low;
        int16_t if_red = g[i] - b[i], if_green = 2 * chroma + b[i] - r[i], if_blue = 4 * chroma + r[i] - g[i];
        int16_t hue = high == r[i] ? if_red : high == g[i] ? if_green : if_blue, circle = 6 * chroma;
        uint16_t thirty_seconds = (uint32_t)(uint16_t)(circle * 32) * turn >> 16;
        hue += (uint16_t)(thirty_seconds + 16) >> 5;
        hue += hue < 0 ? circle : 0;
        hue -= hue >= circle ? circle : 0;
        r[i] = low + share(hue, chroma);
        g[i] = low + share(hue - 2 * chroma, chroma);
        b[i] = low + share(hue - 4 * chroma, chroma);
    }
}

INLINE void recolour(const Recolouring *by, double mean, uint8_t *restrict to, const uint8_t *restrict from,
                     size_t size) {
    double exact_gain = 1 + by->contrast, exact_shift = multiply_add(-by->contrast, mean, by->brightness);
    if (by->saturation == SAME_SATURATION && !by->turn) return change_tones(exact_gain, exact_shift, to, from, size);
    uint16_t gain = (uint16_t)lrint(exact_gain * (1 << 13));
    int16_t shift = (int16_t)lrint(exact_shift * 32), r[BLOCK] = {0}, g[BLOCK] = {0}, b[BLOCK] = {0};
    for (size_t left = size / 3, count; left; left -= count, from += 3 * count, to += 3 * count) {
        count = left < BLOCK ? left : BLOCK;
        for (size_t i = 0; i < count; i++) {
            r[i] = toned(from[3 * i], gain, shift);
            g[i] = toned(from[3 * i + 1], gain, shift);
            b[i] = toned(from[3 * i + 2], gain, shift);
        }
        saturate(r, g, b, by->saturation);
        turn_hue(r, g, b, by->turn);
        for (size_t i = 0; i < count; i++) to[3 * i] = r[i], to[3 * i + 1] = g[i], to[3 * i + 2] = b[i];
    }
}

INLINE int16_t weighted(uint8_t level, int16_t zero, int16_t factor) {
    return (int16_t)((level - zero) * 8) * factor >> 16;
}

INLINE uint8_t clipped(int16_t level) { return least(most(level, 0), 255); }

INLINE void line_to_rgb(Matrix by, uint8_t *restrict to, const uint8_t *restrict y, const uint8_t *restrict u,
                        const uint8_t *restrict v, int64_t width) {
    for (int64_t x = 0; x < width; x += BLOCK) {
        int64_t count = width - x < BLOCK ? width - x : BLOCK;
        int16_t r[BLOCK], g[BLOCK], b[BLOCK];
        for (int64_t i = 0; i < (count + 1) / 2; i++) {
            uint8_t own_u = u[x / 2 + i], own_v = v[x / 2 + i];
            r[2 * i] = r[2 * i + 1] = weighted(own_v, 128, by.red_by_v);
            g[2 * i] = g[2 * i + 1] = weighted(own_u, 128, by.green_by_u) + weighted(own_v, 128, by.green_by_v);
            b[2 * i] = b[2 * i + 1] = weighted(own_u, 128, by.blue_by_u);
        }
        for (int64_t i = 0; i < count; i++, to += 3) {
            int16_t luma = weighted(y[x + i], by.black, by.luma);
            to[0] = clipped(luma + r[i]), to[1] = clipped(luma + g[i]), to[2] = clipped(luma + b[i]);
        }
    }
}

#if defined(__x86_64__)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))

// By hand, since the compiler's own code takes three times as long.
AVX2 static void spread_avx2(uint8_t *to, const uint8_t *from, int64_t count) {
    __m256i places = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 2, -1, 3, 4, 5, -1, 6, 7, 8, -1, 9, 10, 11, -1));
    for (; count >= 10; count -= 8, to += 32, from += 24) {  // the loads reach into the tenth pixel
        __m256i first = _mm256_castsi128_si256(_mm_loadu_si128((const void *)from));
        __m256i pixels = _mm256_inserti128_si256(first, _mm_loadu_si128((const void *)(from + 12)), 1);
        __m256i old = _mm256_loadu_si256((const void *)to);
        _mm256_storeu_si256((void *)to, _mm256_blendv_epi8(_mm256_shuffle_epi8(pixels, places), old, places));
    }
    spread_pixels(to, from, count);
}

AVX2 INLINE __m256i weighted_avx2(__m256i levels, int16_t zero, int16_t factor) {
    __m256i eighths = _mm256_slli_epi16(_mm256_sub_epi16(levels, _mm256_set1_epi16(zero)), 3);
    return _mm256_mulhi_epi16(eighths, _mm256_set1_epi16(factor));
}

// In each half of the result, the 8 even pixels come before the 8 odd ones.
AVX2 INLINE __m256i channel_avx2(__m256i even, __m256i odd, __m256i chroma) {
    return _mm256_packus_epi16(_mm256_add_epi16(even, chroma), _mm256_add_epi16(odd, chroma));
}

// Takes from such a channel `c` its share of 16 bytes of RGB, from byte `at` on, and leaves the others zero.
#define PICK(c, at) ((at) % 3 == (c) ? (at) / 6 + (at) / 3 % 2 * 8 : -1)
#define PICK4(c, at) PICK(c, at), PICK(c, at + 1), PICK(c, at + 2), PICK(c, at + 3)
#define PICK16(c, at) PICK4(c, at), PICK4(c, at + 4), PICK4(c, at + 8), PICK4(c, at + 12)
#define SHARE(channel, c, at) _mm256_shuffle_epi8(channel, _mm256_setr_epi8(PICK16(c, at), PICK16(c, at)))
#define INTERLEAVED(at) (SHARE(r, 0, at) | SHARE(g, 1, at) | SHARE(b, 2, at))

// By hand, since the compiler's own vectors take half as long again as swscale.
AVX2 INLINE void line_to_rgb_avx2(Matrix by, uint8_t *to, const uint8_t *y, const uint8_t *u, const uint8_t *v,
                                  int64_t width) {
    int64_t done = width < 32 ? 0 : width & ~1;
    for (int64_t next = 0; next < done; next += 32) {
        int64_t x = next + 32 > done ? done - 32 : next;  // the last turn overlaps the one before
        __m256i levels = _mm256_loadu_si256((const void *)(y + x));
        __m256i even = weighted_avx2(levels & _mm256_set1_epi16(255), by.black, by.luma);
        __m256i odd = weighted_avx2(_mm256_srli_epi16(levels, 8), by.black, by.luma);
        __m256i us = _mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)(u + x / 2)));
        __m256i vs = _mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)(v + x / 2)));
        __m256i green = _mm256_add_epi16(weighted_avx2(us, 128, by.green_by_u), weighted_avx2(vs, 128, by.green_by_v));
        __m256i r = channel_avx2(even, odd, weighted_avx2(vs, 128, by.red_by_v)), g = channel_avx2(even, odd, green);
        __m256i b = channel_avx2(even, odd, weighted_avx2(us, 128, by.blue_by_u));
        __m256i first = INTERLEAVED(0), second = INTERLEAVED(16), third = INTERLEAVED(32);
        _mm256_storeu_si256((void *)(to + 3 * x), _mm256_permute2x128_si256(first, second, 0x20));
        _mm256_storeu_si256((void *)(to + 3 * x + 32), _mm256_permute2x128_si256(third, first, 0x30));
        _mm256_storeu_si256((void *)(to + 3 * x + 64), _mm256_permute2x128_si256(second, third, 0x31));
    }
    line_to_rgb(by, to + 3 * done, y + done, u + done / 2, v + done / 2, width - done);
}
#endif

INLINE uint8_t *line_of(const Plane *plane, int64_t line) { return plane->pixels + line * plane->stride; }

// The same source, compiled for each instruction set.
#define DEFINE_LOOPS(NAME, TARGET, SPREAD, LINE_TO_RGB)                                                         \
    TARGET static void copy_##NAME(const Frames *to, const Frames *from, const int64_t shape[4]) {              \
        copy_frames(to, from, shape, SPREAD);                                                                   \
    }                                                                                                           \
    TARGET static void blend_##NAME(const Blend *by, uint8_t *to, const uint8_t *from, int64_t line_bytes) {    \
        blend_lines(by, to, from, line_bytes);                                                                  \
    }                                                                                                           \
    TARGET static void recolour_##NAME(const Recolouring *by, double mean, uint8_t *to, const uint8_t *from,    \
                                       size_t size) {                                                           \
        recolour(by, mean, to, from, size);                                                                     \
    }                                                                                                           \
    TARGET static void to_rgb_##NAME(Matrix by, const Picture *p) {                                             \
        for (int64_t line = 0, halves = p->u.lines < p->y.lines; line < p->y.lines; line++)                     \
            LINE_TO_RGB(by, line_of(&p->rgb, line), line_of(&p->y, line), line_of(&p->u, line >> halves),       \
                        line_of(&p->v, line >> halves), p->width);                                              \
    }                                                                                                           \
    const PixelLoops NAME = {copy_##NAME, blend_##NAME, recolour_##NAME, to_rgb_##NAME}

DEFINE_LOOPS(PORTABLE_PIXELS, , spread_pixels, line_to_rgb);
#if defined(__x86_64__)
DEFINE_LOOPS(AVX2_PIXELS, AVX2, spread_avx2, line_to_rgb_avx2);
#endif
