// The usual case of making, entering, leaving and recording a scope. The package works without it.
//
// Between the phases of a training step the processor's caches are cold, and a scope costs what it
// touches: each function of Python's that it calls, and each new object. The Python code is the
// definition. This does the same for ints and ASCII text, and hands any other case over before it
// has changed anything. tests/test_speedups.py holds the two to one result.
//
// Python may run, and so may another thread, in any call that makes a container or drops an object.

#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

#if defined(Py_GIL_DISABLED) || !PY_LITTLE_ENDIAN
#error "this needs the GIL and a little-endian processor"
#endif

typedef struct {
  uint32_t checksum, size;
} Block;

// The fields of _core/fields.py. An object is NULL until it is set.

typedef struct {
  PyObject_HEAD
  PyObject *_values, *_encoded;
  char _plain;
} Entry;

typedef struct {
  PyObject_HEAD
  PyObject *entry, *link, *parent, *merged, *owner, *outer, *hidden, *valid, *line, *era;
  long long thread, runner;
  double since;
  int depth;
  unsigned int checksum;
  uint64_t switches;    // One more than the thread's count of context switches, or 0 in a loop.
  uint64_t counted_by;  // The id of that thread's state, which unlike `thread` is never reused.
  int lane;             // Where `append` wrote it, and what that lane held before and after.
  Block before, after;
} Frame;

// What `connect` takes from Python, by name.
// clang-format off
#define CONNECTED(DO)                                                                \
  DO(frame_type) DO(top) DO(key) DO(declared) DO(secret_names)                       \
  DO(has_stashed) DO(get_stashed) DO(stash) DO(unstash) DO(backward_id)              \
  DO(running_loop) DO(current_task)                                                  \
  DO(refreshed_loops) DO(enter_in_loop) DO(leave_in_loop)                            \
  DO(enter) DO(exit) DO(abandon) DO(add_note)
// clang-format on
#define DECLARE(name) PyObject* name;

typedef struct {
  CONNECTED(DECLARE)
  PyObject *entered, *left;  // From `observe`, as is the rest.
  PyObject* shown;           // Each lane's frame, while the record is the only observer.
  Py_buffer memory;
  Py_ssize_t first_lane;
  long long main_runner;
} State;

extern State state;

PyObject* make_scope(PyObject* type, PyObject* values);
PyObject* enter_scope(PyObject* self, PyObject* nothing);
PyObject* leave_scope(PyObject* self, PyObject* const* args, Py_ssize_t count);
PyObject* set_top(PyObject* module, PyObject* frame);
PyObject* observe(PyObject* module, PyObject* args);
bool tell_entered(Frame* frame, const Entry* entry);
bool tell_left(Frame* frame);

static inline Frame* as_frame(PyObject* object) {
  return object && (PyObject*)Py_TYPE(object) == state.frame_type ? (Frame*)object : NULL;
}

// Drop the result of a call, and say whether it succeeded.
static inline bool done(PyObject* result) {
  Py_XDECREF(result);
  return result != NULL;
}

static inline PyObject* call(PyObject* function, size_t count, PyObject* first, PyObject* second) {
  PyObject* arguments[] = {first, second};
  return PyObject_Vectorcall(function, arguments, count, NULL);
}

static inline double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_REALTIME, &time);
  return (double)((int64_t)time.tv_sec * 1000000000 + time.tv_nsec) / 1e9;
}
