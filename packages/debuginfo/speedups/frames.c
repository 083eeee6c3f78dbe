// `__enter__` and `__exit__`, as `_enter` and `_exit` of _core/frames.py do them.

#include "speedups.h"

enum { NOBODY = -1, DEEP = 64 };
#define IN_A_LOOP Py_False

// Drop the result of a call, and say whether it was this object.
static bool gives(PyObject* result, PyObject* wanted) {
  const bool same = result == wanted;
  return done(result) && same;
}

static bool is_connected(void) {
  if (state.top == NULL) {
    PyErr_SetString(PyExc_RuntimeError, "connect() has not been called");
  }
  return state.top != NULL;
}

static PyObject* get_top(void) {
  PyObject* top = NULL;
  return is_connected() && PyContextVar_Get(state.top, Py_None, &top) == 0 ? top : NULL;
}

// Python 3.11 collects garbage inside `set`, and crashes if a finalizer then sets a variable too.
PyObject* set_top(PyObject* Py_UNUSED(module), PyObject* frame) {
  const bool paused = PY_VERSION_HEX < 0x030c0000 && PyGC_Disable();
  PyObject* token = is_connected() ? PyContextVar_Set(state.top, frame) : NULL;
  if (paused) {
    PyGC_Enable();
  }
  return token;
}

// None if there is none: torch 2.9 cannot remove a key, and holds None under it.
static PyObject* saved_mirror(void) {
  if (gives(call(state.has_stashed, 1, state.key, NULL), Py_False)) {
    Py_RETURN_NONE;
  }
  return PyErr_Occurred() ? NULL : call(state.get_stashed, 1, state.key, NULL);
}

static bool put_back_mirror(PyObject* mirror) {
  return done(mirror == Py_None ? call(state.unstash, 1, state.key, NULL)
                                : call(state.stash, 2, state.key, mirror));
}

// Whether the thread does not work for another, whose values it would have to borrow.
static bool borrows_nothing(void) {
  if (!gives(saved_mirror(), Py_None)) {
    return false;
  }
  PyObject* id = call(state.backward_id, 0, NULL, NULL);
  const bool outside_backward = id != NULL && PyLong_AsLong(id) == -1 && !PyErr_Occurred();
  Py_XDECREF(id);
  return outside_backward;
}

// The id of the task, or else of the thread. On an error it is NOBODY.
static long long runner_in(PyObject* loop, long long thread) {
  PyObject* task = call(state.current_task, 1, loop, NULL);
  const long long runner = task == Py_None ? thread : (long long)(uintptr_t)task;
  return done(task) ? runner : NOBODY;
}

// The mirror that a new frame would cover. NULL with no error, if it is not its outer frame's.
static PyObject* get_hidden(const Frame* outer, long long thread) {
  if (outer == NULL) {
    return Py_NewRef(Py_None);
  }
  PyObject* hidden = outer->runner == thread ? call(state.get_stashed, 1, state.key, NULL) : NULL;
  if (hidden == NULL && PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_RuntimeError)) {
    PyErr_Clear();  // There is no mirror.
  }
  return hidden;
}

static bool is_refreshed(PyObject* loop) {
  PyObject* kinds = state.refreshed_loops;
  return PyList_GET_SIZE(kinds) == 1 && PyType_Check(PyList_GET_ITEM(kinds, 0)) &&
         PyObject_TypeCheck(loop, (PyTypeObject*)PyList_GET_ITEM(kinds, 0));
}

// NULL with no error, if the case is not the usual one.
static Frame* new_frame(Entry* entry, PyObject* top, bool* refreshed) {
  const PyThreadState* here = PyThreadState_Get();
  const long long thread = (long long)here->thread_id;
  const uint64_t switches = here->context_ver + 1;
  Frame* outer = as_frame(top);
  if (outer ? outer->valid != Py_None || outer->link == NULL || outer->depth >= DEEP
            : top != Py_None || !borrows_nothing()) {
    return NULL;
  }
  // No task can have begun inside the outer scope without a switch of context.
  PyObject* loop = outer && outer->runner == thread && outer->switches == switches &&
                           outer->counted_by == here->id
                       ? Py_NewRef(Py_None)
                       : call(state.running_loop, 0, NULL, NULL);
  const bool in_a_loop = loop != Py_None;
  const long long runner = !loop ? NOBODY : in_a_loop ? runner_in(loop, thread) : thread;
  *refreshed = loop && in_a_loop && is_refreshed(loop);
  Py_XDECREF(loop);
  if (runner == NOBODY) {
    return NULL;
  }
  PyObject* hidden = in_a_loop ? Py_NewRef(IN_A_LOOP) : get_hidden(outer, thread);
  if (hidden == NULL) {
    return NULL;
  }
  Frame* frame = (Frame*)PyType_GenericAlloc((PyTypeObject*)state.frame_type, 0);
  if (frame == NULL) {
    Py_DECREF(hidden);
    return NULL;
  }
  frame->hidden = hidden;
  frame->entry = Py_NewRef(entry);
  frame->owner = Py_NewRef(entry);
  frame->parent = Py_NewRef(top);
  frame->outer = Py_NewRef(top);
  frame->merged = Py_NewRef(Py_None);
  frame->valid = Py_NewRef(Py_None);
  frame->era = Py_NewRef(Py_None);
  frame->thread = thread;
  frame->runner = runner;
  frame->switches = in_a_loop ? 0 : switches;
  frame->counted_by = here->id;
  frame->depth = outer ? outer->depth + 1 : 0;
  frame->since = now();
  if (entry->_encoded == NULL ||
      !(frame->link = PyTuple_Pack(2, entry->_encoded, outer ? outer->link : Py_None))) {
    Py_CLEAR(frame);
  }
  return frame;
}

static bool cover_mirror(Frame* frame, bool refreshed) {
  PyObject *encoded = PyTuple_GET_ITEM(frame->link, 0), *below = PyTuple_GET_ITEM(frame->link, 1);
  PyObject *mirror, *self = (PyObject*)frame;
  if (refreshed) {
    PyObject* found = saved_mirror();
    mirror = found ? PyTuple_Pack(4, encoded, below, self, found) : NULL;
    Py_XDECREF(found);
  } else if (frame->hidden == IN_A_LOOP) {
    return done(call(state.enter_in_loop, 1, self, NULL));
  } else {
    mirror = PyTuple_Pack(3, encoded, below, self);
  }
  const bool covered = mirror != NULL && done(call(state.stash, 2, state.key, mirror));
  Py_XDECREF(mirror);
  return covered;
}

static bool restore_mirror(Frame* frame, PyObject* hidden) {
  if (hidden != IN_A_LOOP) {
    return put_back_mirror(hidden);
  }
  PyObject *self = (PyObject*)frame, *mirror = saved_mirror();
  if (mirror == NULL) {
    return false;
  }
  const bool entered_in_this_step = PyTuple_CheckExact(mirror) && PyTuple_GET_SIZE(mirror) == 4 &&
                                    PyTuple_GET_ITEM(mirror, 2) == self;
  const bool restored = entered_in_this_step ? put_back_mirror(PyTuple_GET_ITEM(mirror, 3))
                                             : done(call(state.leave_in_loop, 1, self, NULL));
  Py_DECREF(mirror);
  return restored;
}

// After Ctrl-C in one of the calls to Python, or the end of the stack. It keeps the error.
static void abandon(Frame* frame) {
  PyObject *kind, *error, *traceback;
  PyErr_Fetch(&kind, &error, &traceback);
  done(call(state.abandon, 1, (PyObject*)frame, NULL));
  PyErr_Restore(kind, error, traceback);
}

static bool open_frame(Frame* frame, Entry* entry, bool refreshed) {
  return done(set_top(NULL, (PyObject*)frame)) && cover_mirror(frame, refreshed) &&
         tell_entered(frame, entry);
}

static bool close_frame(Frame* frame, PyObject* error) {
  if (error != Py_None && !done(call(state.add_note, 2, error, (PyObject*)frame))) {
    if (!PyErr_ExceptionMatches(PyExc_RecursionError)) {
      return false;
    }
    PyErr_Clear();  // An outer scope has room for the note.
  }
  PyObject* outer = Py_NewRef(frame->outer ? frame->outer : Py_None);
  PyObject* hidden = Py_NewRef(frame->hidden ? frame->hidden : Py_None);
  const bool closed =
      done(set_top(NULL, outer)) && restore_mirror(frame, hidden) && tell_left(frame);
  if (closed) {
    frame->runner = NOBODY;
  }
  Py_DECREF(outer);
  Py_DECREF(hidden);
  return closed;
}

PyObject* enter_scope(PyObject* self, PyObject* Py_UNUSED(nothing)) {
  PyObject* top = get_top();
  bool refreshed = false;
  Frame* frame = top ? new_frame((Entry*)self, top, &refreshed) : NULL;
  Py_XDECREF(top);
  if (frame == NULL) {
    return PyErr_Occurred() ? NULL : call(state.enter, 1, self, NULL);
  }
  const bool opened = open_frame(frame, (Entry*)self, refreshed);
  if (!opened) {
    abandon(frame);
  }
  Py_DECREF(frame);
  return opened ? Py_NewRef(Py_None) : NULL;
}

PyObject* leave_scope(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  if (count != 3) {
    return PyErr_Format(PyExc_TypeError, "__exit__ takes 3 arguments, found %zd", count);
  }
  PyObject *result, *top = get_top();
  if (top == NULL) {
    return NULL;
  }
  Frame* frame = as_frame(top);
  if (frame != NULL && frame->owner == self && args[0] != PyExc_GeneratorExit &&
      frame->thread == (long long)PyThreadState_Get()->thread_id) {
    result = close_frame(frame, args[1]) ? Py_NewRef(Py_None) : NULL;
    if (result == NULL) {
      abandon(frame);
    }
  } else {
    PyObject* arguments[] = {self, args[0], args[1], args[2]};
    result = PyObject_Vectorcall(state.exit, arguments, 4, NULL);
  }
  Py_DECREF(top);
  return result;
}
