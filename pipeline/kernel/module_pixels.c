// The Python side of the loops over pixels. Each call checks its arrays, then works without the GIL.
#include "module.h"

// A call's input and output. Views that were never filled may be released too.
typedef struct { Py_buffer from, to; } Arrays;

static bool fits(bool condition) {
    if (!condition) PyErr_SetString(PyExc_ValueError, "The arrays do not fit each other.");
    return condition;
}

static PyObject *finish(Arrays *arrays, bool done) {
    PyBuffer_Release(&arrays->from);
    PyBuffer_Release(&arrays->to);
    return done ? Py_NewRef(Py_None) : NULL;
}

static bool borrow_frames(PyObject *array, int flags, Py_buffer *view, Frames *frames) {
    if (PyObject_GetBuffer(array, view, PyBUF_STRIDES | flags) || !fits(view->ndim == 4 && view->itemsize == 1))
        return false;
    frames->pixels = view->buf;
    for (int axis = 0; axis < 4; axis++) frames->strides[axis] = view->strides[axis];
    return true;
}

PyObject *call_copy(PyObject *module, PyObject *arguments) {
    const Variant *variant;
    PyObject *source, *target;
    Arrays arrays = {0};
    Frames from, to;
    int64_t shape[4];
    bool valid = PyArg_ParseTuple(arguments, "O&OO", as_variant, &variant, &source, &target)
        && borrow_frames(source, 0, &arrays.from, &from) && borrow_frames(target, PyBUF_WRITABLE, &arrays.to, &to);
    for (int axis = 0; valid && axis < 4; axis++)
        valid = fits((shape[axis] = arrays.from.shape[axis]) == arrays.to.shape[axis]);
    if (valid) WITHOUT_GIL(variant->pixels->copy(&to, &from, shape));
    return finish(&arrays, valid);
}

PyObject *call_blend(PyObject *module, PyObject *arguments) {
    const Variant *variant;
    Arrays arrays = {0};
    Py_buffer table;
    Py_ssize_t line_bytes;
    if (!PyArg_ParseTuple(arguments, "O&y*ny*w*", as_variant, &variant, &table, &line_bytes, &arrays.from, &arrays.to))
        return NULL;
    Blend by = {.lines = line_bytes > 0 ? arrays.to.len / line_bytes : 0, .table = table.buf};
    bool valid = fits(by.lines && (uintptr_t)table.buf % sizeof(uint32_t) == 0);
    by.taps = valid ? table.len / sizeof(Tap) / by.lines : 0;
    for (int64_t i = 0; valid && i < by.lines * by.taps; i++)
        valid = fits(by.table[i].line < arrays.from.len / line_bytes);
    if (valid) WITHOUT_GIL(variant->pixels->blend(&by, arrays.to.buf, arrays.from.buf, line_bytes));
    PyBuffer_Release(&table);
    return finish(&arrays, valid);
}

PyObject *call_recolour(PyObject *module, PyObject *arguments) {
    const Variant *variant;
    Arrays arrays = {0};
    Py_buffer real;
    Recolouring by;
    if (!PyArg_ParseTuple(arguments, "O&(ddhH)y*y*w*", as_variant, &variant, &by.contrast, &by.brightness,
                          &by.saturation, &by.turn, &real, &arrays.from, &arrays.to))
        return NULL;
    bool by_pixel = by.saturation != SAME_SATURATION || by.turn;
    bool valid = fits(arrays.from.len == arrays.to.len && !(by_pixel && arrays.from.len % 3));
    if (valid)
        WITHOUT_GIL(variant->pixels->recolour(&by, mean_level(real.buf, real.len), arrays.to.buf, arrays.from.buf,
                                              arrays.from.len));
    PyBuffer_Release(&real);
    return finish(&arrays, valid);
}

PyObject *call_scale(PyObject *module, PyObject *arguments) {
    const Variant *variant;
    Arrays arrays = {0};
    Py_buffer table;
    if (!PyArg_ParseTuple(arguments, "O&y*y*w*", as_variant, &variant, &table, &arrays.from, &arrays.to)) return NULL;
    bool aligned = ((uintptr_t)table.buf | (uintptr_t)arrays.to.buf) % sizeof(float) == 0;
    bool valid = fits(aligned && table.len == sizeof(Scaling) && arrays.to.len == arrays.from.len * 4);
    if (valid) WITHOUT_GIL(variant->scale(table.buf, arrays.to.buf, arrays.from.buf, arrays.from.len, true));
    finish_streaming();
    PyBuffer_Release(&table);
    return finish(&arrays, valid);
}

// Lines may lie at any distance, but each must be contiguous.
static bool borrow_plane(PyObject *array, int flags, int axes, Py_buffer *view, Plane *plane) {
    if (PyObject_GetBuffer(array, view, PyBUF_STRIDES | flags) || !fits(view->ndim == axes && view->itemsize == 1))
        return false;
    *plane = (Plane){view->buf, view->shape[0], view->strides[0]};
    bool has_pixels = axes == 2 || (view->shape[2] == 3 && view->strides[2] == 1);
    return fits(has_pixels && (view->shape[1] < 2 || view->strides[1] == (axes == 2 ? 1 : 3)));
}

PyObject *call_to_rgb(PyObject *module, PyObject *arguments) {
    const Variant *variant;
    PyObject *y, *u, *v, *rgb;
    Py_buffer views[4] = {0};
    Matrix by;
    Picture p;
    bool valid = PyArg_ParseTuple(arguments, "O&(hhhhhh)OOOO", as_variant, &variant, &by.black, &by.luma, &by.red_by_v,
                                  &by.green_by_u, &by.green_by_v, &by.blue_by_u, &y, &u, &v, &rgb)
        && borrow_plane(y, 0, 2, views, &p.y) && borrow_plane(u, 0, 2, views + 1, &p.u)
        && borrow_plane(v, 0, 2, views + 2, &p.v) && borrow_plane(rgb, PyBUF_WRITABLE, 3, views + 3, &p.rgb);
    if (valid) {
        p.width = views[0].shape[1];
        int64_t half = (p.width + 1) / 2;
        valid = fits(p.rgb.lines == p.y.lines && views[3].shape[1] == p.width && views[1].shape[1] == half
                     && views[2].shape[1] == half && p.u.lines == p.v.lines
                     && (p.u.lines == p.y.lines || 2 * p.u.lines == p.y.lines));
    }
    if (valid) WITHOUT_GIL(variant->pixels->to_rgb(by, &p));
    for (int i = 0; i < 4; i++) PyBuffer_Release(views + i);
    return valid ? Py_NewRef(Py_None) : NULL;
}
