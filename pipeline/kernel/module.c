// The Python side of the kernel. It checks that the arrays fit the plan, then executes it without the GIL.
#include "module.h"

#define LARGEST_RECORD ((int64_t)1 << 31)

static const Variant *const *variants;

// Memory of the call's own or, with a view, of an array. All of it is given back when the call ends.
typedef struct Loan { struct Loan *next; Py_buffer view; int64_t memory[]; } Loan;
typedef struct { PyObject *out; Loan *loans; Plan plan; int64_t group_count; } Call;

static bool require(bool condition, const char *what) {
    if (!condition && !PyErr_Occurred()) PyErr_Format(PyExc_ValueError, "The read plan is inconsistent: %s.", what);
    return condition;
}

static void *allocate(Call *call, int64_t count, int64_t item_size) {
    Loan *loan = PyMem_Calloc(1, sizeof *loan + count * item_size);
    if (!loan) return PyErr_NoMemory();
    loan->next = call->loans;
    return (call->loans = loan)->memory;
}

// The memory of a contiguous array and its number of items, or NULL.
static void *borrow(Call *call, PyObject *array, int flags, int64_t item_size, int64_t *count) {
    if (!require(array, "an output is missing") || !allocate(call, 0, 0)) return NULL;
    Py_buffer *view = &call->loans->view;
    if (PyObject_GetBuffer(array, view, flags)) return NULL;
    *count = view->len / item_size;
    bool aligned = (uintptr_t)view->buf % (item_size < 8 ? item_size : 8) == 0;
    return require(view->buf && aligned && view->len % item_size == 0, "an array's shape") ? view->buf : NULL;
}

static void give_back(Call *call) {
    for (Loan *loan; (loan = call->loans); PyMem_Free(loan)) {
        call->loans = loan->next;
        PyBuffer_Release(&loan->view);
    }
}

static void *borrow_output(Call *call, PyObject *key, int64_t item_size, int64_t *count) {
    return borrow(call, PyDict_GetItemWithError(call->out, key), PyBUF_WRITABLE, item_size, count);
}

static bool parse_target(Call *call, PyObject *given, int64_t slots, int64_t step_bytes, Target *target) {
    PyObject *key, *scaling;
    long long offset, size;
    int64_t out_items, scalings = 0;
    if (!PyArg_ParseTuple(given, "OLLO", &key, &offset, &size, &scaling)) return false;
    *target = (Target){offset, size};
    if (scaling != Py_None) target->scaling = borrow(call, scaling, PyBUF_SIMPLE, sizeof(Scaling), &scalings);
    return require(scaling == Py_None || scalings == 1, "a scaling's size")
        && require(offset >= 0 && size > 0 && size <= step_bytes && offset <= step_bytes - size, "a field's place")
        && (target->out = borrow_output(call, key, target->scaling ? sizeof(float) : 1, &out_items))
        && require(out_items == (__int128)slots * size, "an output's size");
}

static bool parse_step_read(Call *call, PyObject *given, Read *read) {
    PyObject *steps, *targets;
    long long group;
    int zero_pad;
    int64_t slots;
    if (!PyArg_ParseTuple(given, "LOpO!", &group, &steps, &zero_pad, &PyTuple_Type, &targets)) return false;
    *read = (Read){.group = group, .zero_pad = zero_pad, .target_count = PyTuple_Size(targets)};
    if (!require(group >= 0 && group < call->group_count && read->target_count, "a group or its fields")) return false;
    if (!(read->steps = borrow(call, steps, PyBUF_SIMPLE, sizeof(int64_t), &slots))) return false;
    read->width = call->plan.rows ? slots / call->plan.rows : 0;
    Target *parsed = allocate(call, read->target_count, sizeof *parsed);
    read->targets = parsed;
    bool valid = parsed && require(read->width * call->plan.rows == slots, "the number of steps");
    for (int64_t i = 0; valid && i < read->target_count; i++)
        valid = parse_target(call, PyTuple_GetItem(targets, i), slots, call->plan.groups[group].step_bytes, &parsed[i]);
    return valid;
}

static bool parse_record_read(Call *call, PyObject *given, Read *read) {
    PyObject *key, *records;
    *read = (Read){0};
    bool valid = PyArg_ParseTuple(given, "OO", &key, &records)
        && (read->records = borrow(call, records, PyBUF_SIMPLE, sizeof(Record), &read->record_count))
        && (read->out = borrow_output(call, key, 1, &read->out_size));
    for (int64_t i = 0; valid && i < read->record_count; i++)
        valid = require(read->records[i].row >= 0 && read->records[i].row < call->plan.rows, "a record's row");
    return valid;
}

static bool check_group(const Group *group) {
    bool positive = group->step_bytes > 0 && group->steps_per_record > 0;
    return require(positive && group->steps_per_record <= LARGEST_RECORD / group->step_bytes, "a record's size");
}

static bool parse_plan(Call *call, PyObject *given, PyObject *extents) {
    PyObject *groups, *entries, *shards, *reads;
    Plan *plan = &call->plan;
    int64_t shard_count;
    Read *parsed;
    bool valid = PyArg_ParseTuple(given, "OOOO!", &groups, &entries, &shards, &PyTuple_Type, &reads)
        && (plan->groups = borrow(call, groups, PyBUF_SIMPLE, sizeof(Group), &call->group_count))
        && (plan->entries = borrow(call, entries, PyBUF_SIMPLE, sizeof(Entry), &plan->rows))
        && (plan->shards = borrow(call, shards, PyBUF_SIMPLE, sizeof(int64_t), &shard_count))
        && (plan->extents = borrow(call, extents, PyBUF_SIMPLE, sizeof(Extent), &plan->extent_count))
        && require(shard_count == plan->rows, "the number of rows")
        && (plan->reads = parsed = allocate(call, plan->read_count = PyTuple_Size(reads), sizeof(Read)));
    for (int64_t i = 0; valid && i < call->group_count; i++) valid = check_group(&plan->groups[i]);
    for (int64_t i = 0; valid && i < plan->read_count; i++) {
        PyObject *read = PyTuple_GetItem(reads, i);
        valid = (PyTuple_Size(read) == 2 ? parse_record_read : parse_step_read)(call, read, &parsed[i]);
    }
    return valid;
}

static PyObject *list_failures(const Status *statuses, int64_t rows) {
    PyObject *failures = PyList_New(0);
    for (int64_t row = 0; failures && row < rows; row++) {
        long long number = row, code = statuses[row].code, position = statuses[row].position;
        if (code == INTACT) continue;
        PyObject *failure = Py_BuildValue("LLL", number, code, position);
        if (!failure || PyList_Append(failures, failure)) Py_CLEAR(failures);
        Py_XDECREF(failure);
    }
    return failures;
}

static PyObject *run(Call *call, const Variant *variant) {
    Status *statuses = allocate(call, call->plan.rows, sizeof *statuses);
    if (!statuses) return NULL;
    claim_bus_errors();  // while the GIL keeps faulthandler and our other threads from doing the same
    int64_t bytes_read;
    WITHOUT_GIL(bytes_read = execute(&call->plan, variant, statuses));
    if (bytes_read < 0) return PyErr_NoMemory();
    return Py_BuildValue("LN", (long long)bytes_read, list_failures(statuses, call->plan.rows));
}

int as_variant(PyObject *name, void *found) {
    const Variant *const *variant = variants;
    while (*variant && (!PyUnicode_Check(name) || PyUnicode_CompareWithASCIIString(name, (*variant)->name))) variant++;
    *(const Variant **)found = *variant;
    return require(*variant, "the variant's name");
}

static PyObject *execute_plan(PyObject *module, PyObject *arguments) {
    const Variant *variant;
    PyObject *plan, *extents;
    Call call = {0};
    if (!PyArg_ParseTuple(arguments, "O&OOO!", as_variant, &variant, &plan, &extents, &PyDict_Type, &call.out))
        return NULL;
    PyObject *result = parse_plan(&call, plan, extents) ? run(&call, variant) : NULL;
    give_back(&call);
    return result;
}

static PyObject *list_variants(PyObject *module, PyObject *nothing) {
    PyObject *names = PyList_New(0);
    for (const Variant *const *variant = variants; names && *variant; variant++) {
        PyObject *name = PyUnicode_FromString((*variant)->name);
        if (!name || PyList_Append(names, name)) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyMethodDef methods[] = {
    {"execute", execute_plan, METH_VARARGS, "execute(variant, plan, extents, out) -> (bytes read, failures)"},
    {"variants", list_variants, METH_NOARGS, "The instruction sets that this CPU can run, fastest first."},
    {"copy", call_copy, METH_VARARGS, "copy(variant, frames, out), for bytes along four axes with any strides"},
    {"blend", call_blend, METH_VARARGS, "blend(variant, taps, bytes of a line, frame, out)"},
    {"recolour", call_recolour, METH_VARARGS, "recolour(variant, recolouring, pixels to take the mean of, pixels, out)"},
    {"scale", call_scale, METH_VARARGS, "scale(variant, table, bytes, floats)"},
    {"to_rgb", call_to_rgb, METH_VARARGS, "to_rgb(variant, matrix, y, u, v, out)"},
    {0},
};

PyMODINIT_FUNC PyInit__kernel(void) {
    static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = methods};
    variants = find_variants();
    return PyModule_Create(&definition);
}
