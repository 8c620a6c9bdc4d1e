// Runs the kernel without Python, so that an emulator can test it for another CPU. emulated.py has the other end.
// It reads plans from stdin as int64s and sized blobs, and answers each with its statuses and outputs.
// With an argument it reads pictures, and answers each with its RGB.
#include <stdio.h>
#include <stdlib.h>

#include "kernel.h"

enum { MOST = 4096 };
static void *blobs[MOST];
static int64_t sizes[MOST], blob_count, outputs[MOST], output_count;

static int64_t number(void) {
    int64_t value;
    if (fread(&value, sizeof value, 1, stdin) != 1) exit(0);
    return value;
}

static void *allocate(int64_t size) {
    if (blob_count == MOST) exit(1);
    sizes[blob_count] = size;
    return blobs[blob_count++] = calloc(1, size + 1);
}

// NULL stands for None.
static void *blob(void) {
    int64_t size = number();
    void *memory = size < 0 ? NULL : allocate(size);
    if (size > 0 && fread(memory, size, 1, stdin) != 1) exit(1);
    return memory;
}

static uint8_t *output(void) {
    outputs[output_count++] = blob_count;
    return blob();
}

static Read read_read(void) {
    Read read = {.records = blob()};
    if (read.records) {
        read.record_count = number();
        read.out_size = number();
        read.out = output();
        return read;
    }
    read.group = number();
    read.width = number();
    read.zero_pad = number();
    read.steps = blob();
    Target *targets = allocate((read.target_count = number()) * sizeof *targets);
    for (Target *target = targets; target < targets + read.target_count; target++) {
        target->offset = number();
        target->size = number();
        target->scaling = blob();
        target->out = output();
    }
    read.targets = targets;
    return read;
}

static Plan read_plan(void) {
    Plan plan = {.rows = number()};
    plan.groups = blob();
    plan.entries = blob();
    plan.shards = blob();
    Extent *extents = allocate((plan.extent_count = number()) * sizeof *extents);
    for (Extent *extent = extents; extent < extents + plan.extent_count; extent++) {
        extent->shard = number();
        extent->start = number();
        extent->stop = number();
        extent->descriptor = number();
        extent->memory = blob();
    }
    Read *reads = allocate((plan.read_count = number()) * sizeof *reads);
    for (int64_t i = 0; i < plan.read_count; i++) reads[i] = read_read();
    plan.extents = extents, plan.reads = reads;
    return plan;
}

static void run_plan(const Variant *variant) {
    Plan plan = read_plan();
    Status *statuses = allocate(plan.rows * sizeof *statuses);
    int64_t bytes_read = execute(&plan, variant, statuses);
    fwrite(&bytes_read, sizeof bytes_read, 1, stdout);
    fwrite(statuses, sizeof *statuses, plan.rows, stdout);
}

static Plane read_plane(uint8_t *pixels) {
    Plane plane = {pixels, number()};
    plane.stride = number();
    return plane;
}

static void run_picture(const Variant *variant) {
    const Matrix *by = blob();
    Picture picture = {.width = number()};
    picture.y = read_plane(blob());
    picture.u = read_plane(blob());
    picture.v = read_plane(blob());
    picture.rgb = read_plane(output());
    variant->pixels->to_rgb(*by, &picture);
}

int main(int argument_count, char **arguments) {
    const Variant *const *variants = find_variants();
    for (const Variant *const *variant = variants; *variant; variant++) printf("%s ", (*variant)->name);
    puts("");
    while (!fflush(stdout)) {
        (argument_count > 1 ? run_picture : run_plan)(variants[number()]);
        for (int64_t i = 0; i < output_count; i++) fwrite(blobs[outputs[i]], 1, sizes[outputs[i]], stdout);
        while (blob_count) free(blobs[--blob_count]);
        output_count = 0;
    }
}
