// Walks a plan: finds each record in its shard, checks it, and hands its steps out. docs/format.md has the layout.
// Every number that comes from a file is bounded before it is used, and every byte is reached through `view`.
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "kernel.h"

#define BLOCK_HEADER 24
#define BLOCK_DATA (65536 - BLOCK_HEADER)
#define CHUNK_HEADER 42
#define CHECK 4
#define FAR ((int64_t)1 << 61)     // past the end of any file, and still safe to add to
#define BUFFER_SIZE (1 << 20)      // the most that one pread takes
#define WORTH_STREAMING (1 << 20)  // a smaller output is better left in the caches
#define PREFETCHED_BYTES 1024

typedef struct {
    const Plan *plan;
    const Variant *variant;
    Status *statuses;
    int64_t row, position, bytes_read;
    int64_t run_end;      // the file position up to which the records that are needed lie back to back
    Extent near;          // the bytes at hand, which may be those in `buffer`
    uint8_t *buffer, *scratch;
} Walk;

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static int64_t advance(int64_t at, int64_t count, int64_t size) {
    __int128 result = at + (__int128)count * size;
    return result < FAR ? (int64_t)result : FAR;
}

static int64_t position_of(int64_t logical) { return logical + BLOCK_HEADER * (logical / BLOCK_DATA + 1); }

// The logical bytes from the start of a chunk to its payload.
static int64_t lead(int64_t size) {
    int64_t varint = 1;
    for (int64_t rest = (size + 2 * CHECK) >> 7; rest; rest >>= 7) varint++;
    return CHUNK_HEADER + varint + CHECK;
}

static int64_t chunk_size(int64_t size) { return lead(size) + size + CHECK; }

static uint32_t mask(uint64_t seal, int64_t logical) {
    uint64_t x = (uint64_t)logical * 0x9E3779B97F4A7C15u + seal;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
    x = (x ^ x >> 27) * 0x94D049BB133111EBu;
    return (uint32_t)(x ^ x >> 31);
}

// Fetching bytes

static bool covers(const Extent *extent, int64_t shard, int64_t position, int64_t size) {
    return extent->shard == shard && extent->start <= position && position + size <= extent->stop;
}

static const Extent *find_extent(const Plan *plan, int64_t shard, int64_t position, int64_t size) {
    int64_t low = 0, high = plan->extent_count;
    while (low < high) {
        const Extent *middle = &plan->extents[(low + high) / 2];
        if (middle->shard < shard || (middle->shard == shard && middle->start <= position)) low = (low + high) / 2 + 1;
        else high = (low + high) / 2;
    }
    while (low-- && plan->extents[low].shard == shard)  // the extents of two windows may overlap
        if (covers(&plan->extents[low], shard, position, size)) return &plan->extents[low];
    return NULL;
}

// Reads as much of the run as the buffer takes, from `position` on.
static int refill(Walk *walk, const Extent *file, int64_t position, int64_t needed) {
    int64_t ahead = least(walk->run_end - position, BUFFER_SIZE), wanted = ahead > needed ? ahead : needed, got = 0;
    walk->near.shard = -1;
    while (got < needed) {
        ssize_t count = pread((int)file->descriptor, walk->buffer + got, wanted - got, position + got);
        if (count == 0) return CUT_SHORT;
        if (count < 0 && errno != EINTR) return -errno;
        if (count > 0) got += count;
    }
    walk->near = (Extent){file->shard, position, position + got, -1, walk->buffer};
    return INTACT;
}

// Points at `size` bytes of the row's shard, at most a block of them.
static int view(Walk *walk, int64_t position, int64_t size, const uint8_t **bytes) {
    int64_t shard = walk->plan->shards[walk->row];
    if (!covers(&walk->near, shard, position, size)) {
        const Extent *extent = find_extent(walk->plan, shard, position, size);
        if (!extent) return CUT_SHORT;
        if (extent->memory) walk->near = *extent;
        int status = extent->memory ? INTACT : refill(walk, extent, position, size);
        if (status) return status;
    }
    *bytes = walk->near.memory + (position - walk->near.start);
    return INTACT;
}

// Copies logical bytes, stepping over the block headers, and carries `crc` through them.
static int copy(Walk *walk, int64_t logical, int64_t size, void *to, uint32_t *crc, bool stream) {
    for (int64_t done = 0, piece; done < size; done += piece) {
        const uint8_t *from;
        piece = least(size - done, BLOCK_DATA - (logical + done) % BLOCK_DATA);
        int status = view(walk, position_of(logical + done), piece, &from);
        if (status) return status;
        *crc = walk->variant->copy_and_sum(*crc, (uint8_t *)to + done, from, piece, stream);
    }
    return INTACT;
}

// Copies the payload at a logical offset, and checks it against the words on either side of it.
static int load(Walk *walk, int64_t start, int64_t size, uint8_t *to, bool stream) {
    walk->position = 0;
    if (start < CHECK || start >= FAR) return CUT_SHORT;
    walk->position = position_of(start - CHECK);
    walk->bytes_read += size + 2 * CHECK;
    uint64_t seal = walk->plan->entries[walk->row].seal;
    uint32_t before = 0, after = 0, unused = 0;
    int status = copy(walk, start - CHECK, CHECK, &before, &unused, false);
    uint32_t crc = ~(before ^ mask(seal, start - CHECK));
    if (!status) status = copy(walk, start, size, to, &crc, stream);
    if (!status) status = copy(walk, start + size, CHECK, &after, &unused, false);
    return status ? status : ~crc == (after ^ mask(seal, start + size)) ? INTACT : FAILS_CHECKSUM;
}

static int64_t end_of(int64_t start, int64_t size) { return position_of(start + size + CHECK - 1) + 1; }

// Steps of a group whose records have one size

// One group of one episode.
typedef struct { const Group *group; int64_t begin, length; } Stretch;

static Stretch find_stretch(const Plan *plan, const Entry *entry, int64_t number) {
    Stretch stretch = {plan->groups, entry->offset < 0 || entry->length < 0 ? FAR : least(entry->offset, FAR), 0};
    for (;; stretch.group++) {
        int64_t size = stretch.group->step_bytes, steps = stretch.group->steps_per_record;
        stretch.length = stretch.group->per_step && entry->length >= 0 ? entry->length : 1;
        if (stretch.group == plan->groups + number) return stretch;
        stretch.begin = advance(stretch.begin, stretch.length / steps, chunk_size(steps * size));
        stretch.begin = advance(stretch.begin, stretch.length % steps > 0, chunk_size(stretch.length % steps * size));
    }
}

static Record find_record(const Stretch *stretch, int64_t number) {
    int64_t steps = stretch->group->steps_per_record, step_bytes = stretch->group->step_bytes;
    int64_t size = least(steps, stretch->length - number * steps) * step_bytes;
    return (Record){0, advance(stretch->begin + lead(size), number, chunk_size(steps * step_bytes)), size};
}

// The step that stands in for one outside the episode, or -1 for zeros.
static int64_t padded(const Read *read, const Stretch *stretch, int64_t step) {
    if (step >= 0 && step < stretch->length) return step;
    return read->zero_pad || !stretch->length ? -1 : step < 0 ? 0 : stretch->length - 1;
}

// Finds how far the records of steps[column:] lie back to back, so that one pread takes them. Returns the next column.
static int64_t measure_run(Walk *walk, const Read *read, const Stretch *stretch, const int64_t *steps, int64_t column) {
    int64_t per_record = stretch->group->steps_per_record, last = padded(read, stretch, steps[column]) / per_record;
    while (++column < read->width) {
        int64_t step = padded(read, stretch, steps[column]);
        if (step < last * per_record || step / per_record > last + 1) break;
        last = step / per_record;
    }
    Record record = find_record(stretch, last);
    walk->run_end = end_of(record.start, record.size);
    return column;
}

static bool is_large(const Walk *walk, const Read *read, int64_t step_bytes) {
    return advance(0, walk->plan->rows * read->width, step_bytes) >= WORTH_STREAMING;
}

static void hand_out(const Walk *walk, const Read *read, const uint8_t *step, int64_t slot) {
    for (const Target *target = read->targets; target < read->targets + read->target_count; target++) {
        const uint8_t *from = step + target->offset;
        if (target->scaling) {
            float *to = (float *)target->out + slot * target->size;
            walk->variant->scale(target->scaling, to, from, target->size, is_large(walk, read, 4 * target->size));
        } else if (from != target->out + slot * target->size) {
            memcpy(target->out + slot * target->size, from, target->size);
        }
    }
}

// Small or strided windows would spend their time waiting for memory, so the next run's is asked for early.
static void prefetch_run(const Plan *plan, const Read *read, int64_t row, int64_t column) {
    if (row >= plan->rows || column >= read->width) return;
    Stretch stretch = find_stretch(plan, &plan->entries[row], read->group);
    int64_t step = padded(read, &stretch, read->steps[row * read->width + column]);
    Record record = find_record(&stretch, step < 0 ? 0 : step / stretch.group->steps_per_record);
    int64_t position = position_of(record.start), size = least(record.size, PREFETCHED_BYTES);
    const Extent *extent = find_extent(plan, plan->shards[row], position, size);
    for (int64_t at = 0; extent && extent->memory && at < size; at += 64)
        __builtin_prefetch(extent->memory + (position - extent->start) + at);
}

static int read_steps(Walk *walk, const Read *read) {
    Stretch stretch = find_stretch(walk->plan, &walk->plan->entries[walk->row], read->group);
    int64_t step_bytes = stretch.group->step_bytes, per_record = stretch.group->steps_per_record;
    const int64_t *steps = read->steps + walk->row * read->width;
    const Target *first = read->targets;
    // A record that is one step of one field goes straight to its place. Others are taken apart in the scratch space.
    bool direct = per_record == 1 && first->size == step_bytes && !first->scaling;
    uint8_t *held = NULL;
    prefetch_run(walk->plan, read, walk->row + 1, 0);
    for (int64_t column = 0, held_from = -1, run_stop = 0; column < read->width; column++) {
        int64_t step = padded(read, &stretch, steps[column]), slot = walk->row * read->width + column;
        uint8_t *place = direct ? first->out + slot * step_bytes : walk->scratch;
        if (step < 0) {
            held_from = -1;
            hand_out(walk, read, memset(place, 0, step_bytes), slot);
            continue;
        }
        if (held_from < 0 || step < held_from || step - held_from >= per_record) {
            if (column >= run_stop) {
                run_stop = measure_run(walk, read, &stretch, steps, column);
                prefetch_run(walk->plan, read, walk->row, run_stop);
            }
            Record record = find_record(&stretch, step / per_record);
            int status = load(walk, record.start, record.size, place, direct && is_large(walk, read, step_bytes));
            if (status) return status;
            held = place, held_from = step - step % per_record;
        }
        hand_out(walk, read, held + (step - held_from) * step_bytes, slot);
    }
    return INTACT;
}

// Records that an offsets group lists

static bool is_possible(const Read *read, const Record *record) {
    bool in_file = record->start >= CHECK && record->start < FAR && record->size >= 0;
    return in_file && record->slot >= 0 && record->size <= read->out_size - record->slot;
}

static bool follows(const Record *next, const Record *last) {
    return next->row == last->row && next->start - lead(next->size) == last->start + last->size + CHECK;
}

static const Record *measure_listed_run(Walk *walk, const Read *read, const Record *last) {
    const Record *stop = read->records + read->record_count;
    while (last + 1 < stop && is_possible(read, last + 1) && follows(last + 1, last)) last++;
    walk->run_end = end_of(last->start, last->size);
    return last + 1;
}

// The plan

static bool begin_row(Walk *walk, int64_t row) {
    walk->row = row, walk->position = 0;
    return walk->plan->shards[row] >= 0 && walk->statuses[row].code == INTACT;
}

static void end_row(Walk *walk, int status) {
    if (status) walk->statuses[walk->row] = (Status){status, walk->position};
}

static void read_records(Walk *walk, const Read *read) {
    const Record *run_stop = read->records;
    for (const Record *record = read->records; record < read->records + read->record_count; record++) {
        if (!begin_row(walk, record->row)) continue;
        bool possible = is_possible(read, record);
        if (possible && record >= run_stop) run_stop = measure_listed_run(walk, read, record);
        end_row(walk, possible ? load(walk, record->start, record->size, read->out + record->slot, false) : CUT_SHORT);
    }
}

static void read_all(void *argument) {
    Walk *walk = argument;
    for (const Read *read = walk->plan->reads; read < walk->plan->reads + walk->plan->read_count; read++) {
        if (read->records) read_records(walk, read);
        for (int64_t row = 0; row < walk->plan->rows && !read->records; row++)
            if (begin_row(walk, row)) end_row(walk, read_steps(walk, read));
    }
}

int64_t execute(const Plan *plan, const Variant *variant, Status *statuses) {
    int64_t largest = 1;
    for (const Read *read = plan->reads; read < plan->reads + plan->read_count; read++) {
        const Group *group = read->records ? NULL : &plan->groups[read->group];
        int64_t size = group ? group->step_bytes * group->steps_per_record : 0;
        largest = size > largest ? size : largest;
    }
    Walk walk = {plan, variant, statuses, .near.shard = -1, .buffer = malloc(BUFFER_SIZE), .scratch = malloc(largest)};
    if (!walk.buffer || !walk.scratch) walk.bytes_read = -1;
    // Each turn passes over the rows that have failed, so this ends.
    else while (!survives_bus_errors(read_all, &walk)) end_row(&walk, BUS_ERROR);
    finish_streaming();
    free(walk.buffer);
    free(walk.scratch);
    return walk.bytes_read;
}
