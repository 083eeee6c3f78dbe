// Tell the observers of a change, and where the record is the only one, write it here.
//
// A lane that shows the outer frame already holds all but the new scope. So entering appends to it,
// and leaving puts the old size and checksum back; the lane then reads as if _record/journal.py had
// written it. No Python runs between the checks and the write.

#include "speedups.h"

#include <stdatomic.h>
#include <string.h>

enum { LANES = 16, LANE_SIZE = 2048, SCOPE_MARK = 0xff };  // As in _layout.py.

typedef struct {
  double changed;
  char name[56];
  Block block;
  unsigned char scopes[LANE_SIZE - 64 - sizeof(Block)];
} Lane;

// zlib's, with a table of one cache line.
static uint32_t crc32(uint32_t crc, const unsigned char* data, size_t size) {
  static const uint32_t table[16] = {0x00000000, 0x1db71064, 0x3b6e20c8, 0x26d930ac,
                                     0x76dc4190, 0x6b6b51f4, 0x4db26158, 0x5005713c,
                                     0xedb88320, 0xf00f9344, 0xd6d6a3e8, 0xcb61b38c,
                                     0x9b64c2b0, 0x86d3d2d4, 0xa00ae278, 0xbdbdf21c};
  crc = ~crc;
  while (size--) {
    crc ^= *data++;
    crc = (crc >> 4) ^ table[crc & 15];
    crc = (crc >> 4) ^ table[crc & 15];
  }
  return ~crc;
}

static bool has_secrets(PyObject* values) {
  PyObject* name;
  Py_ssize_t position = 0;
  while (PySet_GET_SIZE(state.secret_names) && PyDict_Next(values, &position, &name, NULL)) {
    if (!PyUnicode_CheckExact(name) || PySet_Contains(state.secret_names, name) != 0) {
      return true;
    }
  }
  return false;
}

static bool is_recording(void) {
  return state.shown != NULL && PyList_GET_SIZE(state.shown) == LANES;
}

static Lane* lane_at(int index) {
  return (Lane*)((char*)state.memory.buf + state.first_lane) + index;
}

// The runner's own lane if it shows the outer frame, or else -1. The last lane is nobody's own.
static int lane_for(const Frame* frame) {
  if (frame->runner == state.main_runner) {
    return PyList_GET_ITEM(state.shown, 0) == frame->outer ? 0 : -1;
  }
  const Frame* outer = as_frame(frame->outer);
  for (int index = 1; outer && outer->runner == frame->runner && index < LANES - 1; index++) {
    if (PyList_GET_ITEM(state.shown, index) == frame->outer) {
      return index;
    }
  }
  return -1;
}

static bool same(Block one, Block other) {
  return one.size == other.size && one.checksum == other.checksum;
}

// Whether the block is this frame's. A child shares the memory until it has a record of its own.
static bool is_of(Block block, const Frame* frame) {
  if (frame == NULL || block.size == 0) {
    return frame == NULL && same(block, (Block){0});
  }
  return same(block, frame->after) ||
         (frame->line != NULL && PyBytes_CheckExact(frame->line) &&
          same(block, (Block){frame->checksum, (uint32_t)PyBytes_GET_SIZE(frame->line)}));
}

static void show(int index, PyObject* frame, Block block, double changed) {
  atomic_thread_fence(memory_order_release);  // A reader that sees the size finds the scope.
  lane_at(index)->block = block;
  lane_at(index)->changed = changed;
  PyObject* shown = PyList_GET_ITEM(state.shown, index);
  PyList_SET_ITEM(state.shown, index, Py_NewRef(frame));
  Py_DECREF(shown);
}

static bool append(Frame* frame, const Entry* entry) {
  const int index = is_recording() ? lane_for(frame) : -1;
  if (index < 0 || !entry->_plain || entry->_values == NULL || !PyDict_CheckExact(entry->_values) ||
      entry->_encoded == NULL || !PyBytes_CheckExact(entry->_encoded) ||
      has_secrets(entry->_values)) {
    return false;
  }
  Lane* lane = lane_at(index);
  const Block before = lane->block;
  const size_t opening = 1 + sizeof frame->since;
  const size_t size = opening + (size_t)PyBytes_GET_SIZE(entry->_encoded);
  if (!is_of(before, as_frame(frame->outer)) ||
      (uint64_t)before.size + size > sizeof lane->scopes) {
    return false;
  }
  unsigned char* at = lane->scopes + before.size;
  at[0] = SCOPE_MARK;
  memcpy(at + 1, &frame->since, sizeof frame->since);
  memcpy(at + opening, PyBytes_AS_STRING(entry->_encoded), size - opening);
  frame->lane = index;
  frame->before = before;
  frame->after = (Block){crc32(before.checksum, at, size), before.size + (uint32_t)size};
  show(index, (PyObject*)frame, frame->after, frame->since);
  return true;
}

// Not if the lane has been written anew, as when a name becomes secret.
static bool take_back(const Frame* frame) {
  const Frame* outer = as_frame(frame->outer);
  if (!is_recording() || frame->after.size == 0 ||
      (outer ? outer->runner != frame->runner : frame->outer != Py_None) ||
      PyList_GET_ITEM(state.shown, frame->lane) != (PyObject*)frame ||
      !same(lane_at(frame->lane)->block, frame->after)) {
    return false;
  }
  show(frame->lane, frame->outer, frame->before, now());
  return true;
}

static bool notify(PyObject* observer, Frame* frame) {
  if (observer == NULL || observer == Py_None) {
    return true;
  }
  Py_INCREF(observer);  // It may be replaced while it runs.
  const bool succeeded = done(call(observer, 1, (PyObject*)frame, NULL));
  Py_DECREF(observer);
  return succeeded;
}

bool tell_entered(Frame* frame, const Entry* entry) {
  return append(frame, entry) || notify(state.entered, frame);
}

bool tell_left(Frame* frame) { return take_back(frame) || notify(state.left, frame); }

// observe(entered, left, *lanes), with the `Lanes` of _core/frames.py, or without.
PyObject* observe(PyObject* Py_UNUSED(module), PyObject* args) {
  PyObject *entered, *left, *shown = NULL;
  Py_buffer memory = {0};
  Py_ssize_t first = 0;
  long long main_runner = 0;
  if (!PyArg_ParseTuple(args, "OO|w*nO!L", &entered, &left, &memory, &first, &PyList_Type, &shown,
                        &main_runner)) {
    return NULL;
  }
  if (memory.obj != NULL && (shown == NULL || first < 0 || first % sizeof(double) != 0 ||
                             memory.len - first < (Py_ssize_t)(LANES * sizeof(Lane)))) {
    PyBuffer_Release(&memory);
    return PyErr_Format(PyExc_ValueError, "observe: expected a record with %d lanes", LANES);
  }
  State old = state;
  state.entered = Py_NewRef(entered);
  state.left = Py_NewRef(left);
  state.shown = Py_XNewRef(shown);
  state.memory = memory;
  state.first_lane = first;
  state.main_runner = main_runner;
  PyBuffer_Release(&old.memory);
  Py_XDECREF(old.entered);
  Py_XDECREF(old.left);
  Py_XDECREF(old.shown);
  Py_RETURN_NONE;
}
