// The loops of the image transforms. ops/frames/reference.py does the same work in NumPy, to the last bit.
#include <math.h>
#include <string.h>

#include "kernel.h"

#define INLINE static inline __attribute__((always_inline))
#define BLOCK 256  // pixels that are recoloured at a time

INLINE void copy_items(uint8_t *to, int64_t to_stride, const uint8_t *from, int64_t from_stride, int64_t count,
                       size_t size) {
    for (int64_t i = 0; i < count; i++) memcpy(to + i * to_stride, from + i * from_stride, size);
}

static void copy_line(uint8_t *to, const int64_t *to_strides, const uint8_t *from, const int64_t *from_strides,
                      int64_t width, int64_t channels) {
    bool packed = to_strides[1] == 1 && from_strides[1] == 1;
    if (packed && to_strides[0] == channels && from_strides[0] == channels) memcpy(to, from, width * channels);
    else if (packed && channels == 3) copy_items(to, to_strides[0], from, from_strides[0], width, 3);
    else if (packed && channels > 3) copy_items(to, to_strides[0], from, from_strides[0], width, channels);
    else
        for (int64_t c = 0; c < channels; c++)
            copy_items(to + c * to_strides[1], to_strides[0], from + c * from_strides[1], from_strides[0], width, 1);
}

void copy_frames(const Frames *to, const Frames *from, const int64_t shape[4]) {
    for (int64_t frame = 0; frame < shape[0]; frame++)
        for (int64_t y = 0; y < shape[1]; y++)
            copy_line(to->pixels + frame * to->strides[0] + y * to->strides[1], to->strides + 2,
                      from->pixels + frame * from->strides[0] + y * from->strides[1], from->strides + 2, shape[2],
                      shape[3]);
}

uint64_t sum_bytes(const uint8_t *from, size_t count) {
    uint64_t total = 0;
    for (; count >= 256; count -= 256, from += 256) {
        uint16_t part = 0;  // narrow sums make wide vectors
        for (int i = 0; i < 256; i++) part += from[i];
        total += part;
    }
    while (count--) total += *from++;
    return total;
}

static void tabulate_tones(const Recolouring *by, uint8_t tones[256]) {
    for (int level = 0; level < 256; level++) {
        volatile double stretched = level * by->gain;  // so that it is rounded before the sum, as in NumPy
        double tone = stretched + by->shift;
        tones[level] = (uint8_t)lrint(tone > 0 ? tone < 255 ? tone : 255 : 0);
    }
}

INLINE int16_t least(int16_t a, int16_t b) { return a < b ? a : b; }
INLINE int16_t most(int16_t a, int16_t b) { return a > b ? a : b; }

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

INLINE void recolour(const Recolouring *by, uint8_t *restrict to, const uint8_t *restrict from, size_t size) {
    uint8_t tones[256];
    tabulate_tones(by, tones);
    if (by->saturation == SAME_SATURATION && !by->turn) {
        for (size_t i = 0; i < size; i++) to[i] = tones[from[i]];
        return;
    }
    int16_t r[BLOCK] = {0}, g[BLOCK] = {0}, b[BLOCK] = {0};
    for (size_t left = size / 3, count; left; left -= count, from += 3 * count, to += 3 * count) {
        count = left < BLOCK ? left : BLOCK;
        for (size_t i = 0; i < count; i++)
            r[i] = tones[from[3 * i]], g[i] = tones[from[3 * i + 1]], b[i] = tones[from[3 * i + 2]];
        saturate(r, g, b, by->saturation);
        turn_hue(r, g, b, by->turn);
        for (size_t i = 0; i < count; i++) to[3 * i] = r[i], to[3 * i + 1] = g[i], to[3 * i + 2] = b[i];
    }
}

void recolour_portable(const Recolouring *by, uint8_t *to, const uint8_t *from, size_t size) {
    recolour(by, to, from, size);
}

#if defined(__x86_64__)
__attribute__((target("avx2")))
void recolour_avx2(const Recolouring *by, uint8_t *to, const uint8_t *from, size_t size) {
    recolour(by, to, from, size);
}
#endif
