// The native executor of read plans. plan.py describes the same structures, and reference.py does the same work.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A row's status. A negative one is an errno.
enum { INTACT = 0, CUT_SHORT = 1, FAILS_CHECKSUM = 2, BUS_ERROR = 3 };

typedef struct { int64_t step_bytes, steps_per_record, per_step; } Group;
typedef struct { int64_t length; uint64_t id, seal; int64_t offset; } Entry;
typedef struct { int64_t row, start, size, slot; } Record;
typedef struct { int64_t code, position; } Status;

// The bytes of a shard from `start` to `stop`: in memory or, where that is NULL, behind a descriptor.
typedef struct { int64_t shard, start, stop, descriptor; const uint8_t *memory; } Extent;

// y = clip((x - coarse - fine) / scale + shift, low, high). The entries repeat every PERIOD values of a step.
enum { PERIOD = 24, ENTRIES = 32 };
typedef float Entries[ENTRIES];
typedef struct { Entries coarse, fine, scale, shift, low, high; } Scaling;

// One field: `size` bytes at `offset` in each step. With a scaling, each byte becomes a float.
typedef struct { int64_t offset, size; const Scaling *scaling; uint8_t *out; } Target;

// Either some steps of a group, or, if `records` is set, payloads that go to their slots of `out`.
typedef struct {
    int64_t group, width, zero_pad, target_count;
    const int64_t *steps;
    const Target *targets;
    int64_t record_count, out_size;
    const Record *records;
    uint8_t *out;
} Read;

typedef struct {
    int64_t rows, read_count, extent_count;
    const Group *groups;
    const Entry *entries;
    const int64_t *shards;  // a row whose shard is negative is left alone
    const Read *reads;
    const Extent *extents;  // sorted by shard and start
} Plan;

// Contrast about the mean level, then brightness, a factor of saturation, and a turn of hue in 65,536ths of the circle.
enum { SAME_SATURATION = 1 << 13 };
typedef struct { double contrast, brightness; int16_t saturation; uint16_t turn; } Recolouring;

// Bytes along frames, height, width and channels.
typedef struct { uint8_t *pixels; int64_t strides[4]; } Frames;

// Each line of the result is a weighted sum of `taps` lines. Its weights have 22 bits after the point, and sum to 1.
typedef struct { uint32_t line, weight; } Tap;
typedef struct { int64_t lines, taps; const Tap *table; } Blend;

// The level of black, and factors with 13 bits after the point.
typedef struct { int16_t black, luma, red_by_v, green_by_u, green_by_v, blue_by_u; } Matrix;

// Lines of bytes. U and V have half the columns of Y, rounded up, and all or half of its lines.
typedef struct { uint8_t *pixels; int64_t lines, stride; } Plane;
typedef struct { Plane y, u, v, rgb; int64_t width; } Picture;

typedef struct {
    void (*copy)(const Frames *to, const Frames *from, const int64_t shape[4]);
    void (*blend)(const Blend *by, uint8_t *to, const uint8_t *from, int64_t line_bytes);
    void (*recolour)(const Recolouring *by, double mean, uint8_t *to, const uint8_t *from, size_t size);
    void (*to_rgb)(Matrix by, const Picture *picture);
} PixelLoops;

extern const PixelLoops PORTABLE_PIXELS, AVX2_PIXELS;
double mean_level(const uint8_t *from, size_t count);

// The inner loops for one instruction set. With `stream`, they may write past the caches.
typedef struct {
    const char *name;
    uint32_t (*copy_and_sum)(uint32_t crc, uint8_t *to, const uint8_t *from, size_t size, bool stream);
    void (*scale)(const Scaling *scaling, float *to, const uint8_t *from, size_t count, bool stream);
    const PixelLoops *pixels;
} Variant;

// Lists the variants that this CPU can run, fastest first, up to a NULL. Call it once, before all else.
const Variant *const *find_variants(void);
void finish_streaming(void);

// Fills in the status of each row that fails. Returns the bytes of the records read, or -1 without memory.
int64_t execute(const Plan *plan, const Variant *variant, Status *statuses);

// Puts our SIGBUS handler in front of any other. Calls must not overlap.
void claim_bus_errors(void);
// Runs `work`, and returns false if a bus error cut it short.
bool survives_bus_errors(void (*work)(void *), void *argument);
