// The module, and the two classes that Python extends.

#include "speedups.h"

#include <structmember.h>

State state;

#define ENTRY_OBJECTS(DO) DO(_values) DO(_encoded)
#define FRAME_OBJECTS(DO) \
  DO(entry) DO(link) DO(parent) DO(merged) DO(owner) DO(outer) DO(hidden) DO(valid) DO(line) DO(era)
#define VISIT(name) Py_VISIT(self->name);
#define CLEAR(name) Py_CLEAR(self->name);
#define MEMBER(type, kind, name) {#name, kind, offsetof(type, name), 0, NULL},
#define ENTRY_MEMBER(name) MEMBER(Entry, T_OBJECT_EX, name)
#define FRAME_MEMBER(name) MEMBER(Frame, T_OBJECT_EX, name)

#define DEFINE_TYPE(Name, OBJECTS, members, methods)                             \
  static int traverse_##Name(PyObject* object, visitproc visit, void* arg) {     \
    Name* self = (Name*)object;                                                  \
    OBJECTS(VISIT)                                                               \
    return 0;                                                                    \
  }                                                                              \
  static int clear_##Name(PyObject* object) {                                    \
    Name* self = (Name*)object;                                                  \
    OBJECTS(CLEAR)                                                               \
    return 0;                                                                    \
  }                                                                              \
  static void free_##Name(PyObject* object) {                                    \
    PyObject_GC_UnTrack(object);                                                 \
    clear_##Name(object);                                                        \
    Py_TYPE(object)->tp_free(object);                                            \
  }                                                                              \
  static PyTypeObject Name##Type = {                                             \
      .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name =                        \
          "torchkeel.debuginfo._speedups." #Name "Fields",                       \
      .tp_basicsize = sizeof(Name),                                              \
      .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, \
      .tp_new = PyType_GenericNew,                                               \
      .tp_traverse = traverse_##Name,                                            \
      .tp_clear = clear_##Name,                                                  \
      .tp_dealloc = free_##Name,                                                 \
      .tp_members = members,                                                     \
      .tp_methods = methods};

static PyMemberDef entry_members[] = {ENTRY_OBJECTS(ENTRY_MEMBER) MEMBER(Entry, T_BOOL, _plain){0}};
static PyMemberDef frame_members[] = {
    FRAME_OBJECTS(FRAME_MEMBER) MEMBER(Frame, T_LONGLONG, thread) MEMBER(Frame, T_LONGLONG, runner)
        MEMBER(Frame, T_DOUBLE, since) MEMBER(Frame, T_INT, depth)
            MEMBER(Frame, T_UINT, checksum){0}};
static PyMethodDef entry_methods[] = {
    {"_make", make_scope, METH_O | METH_CLASS, NULL},
    {"__enter__", enter_scope, METH_NOARGS, NULL},
    {"__exit__", (PyCFunction)(void (*)(void))leave_scope, METH_FASTCALL, NULL},
    {0}};

DEFINE_TYPE(Entry, ENTRY_OBJECTS, entry_members, entry_methods)
DEFINE_TYPE(Frame, FRAME_OBJECTS, frame_members, NULL)

// True only once: `state` is the process's, and a second import of the package would take it over.
static PyObject* claim(PyObject* Py_UNUSED(module), PyObject* Py_UNUSED(nothing)) {
  static bool claimed;
  const bool first = !claimed;
  claimed = true;
  return PyBool_FromLong(first);
}

static PyObject* connect_python(PyObject* Py_UNUSED(module), PyObject* names) {
  State given = state;
#define FIND(name)                                                                   \
  if (!PyDict_Check(names) || !(given.name = PyDict_GetItemString(names, #name))) {  \
    return PyErr_Format(PyExc_TypeError, "connect: expected a dict with %s", #name); \
  }
  CONNECTED(FIND)
  if (!PyType_Check(given.frame_type) ||
      !PyType_IsSubtype((PyTypeObject*)given.frame_type, &FrameType) ||
      !PyDict_CheckExact(given.declared) || !PySet_Check(given.secret_names) ||
      !PyList_CheckExact(given.refreshed_loops)) {
    return PyErr_Format(PyExc_TypeError, "connect: found a value of another type");
  }
#define KEEP(name) \
  state.name = Py_NewRef(given.name);  // For good: a call may be using the old one.
  CONNECTED(KEEP)
  Py_RETURN_NONE;
}

PyMODINIT_FUNC PyInit__speedups(void) {
  static PyMethodDef functions[] = {{"claim", claim, METH_NOARGS, NULL},
                                    {"connect", connect_python, METH_O, NULL},
                                    {"set_top", set_top, METH_O, NULL},
                                    {"observe", observe, METH_VARARGS, NULL},
                                    {0}};
  static PyModuleDef definition = {
      .m_base = PyModuleDef_HEAD_INIT, .m_name = "_speedups", .m_size = -1, .m_methods = functions};
  PyObject* module = PyModule_Create(&definition);
  if (module && (PyModule_AddType(module, &EntryType) || PyModule_AddType(module, &FrameType))) {
    Py_CLEAR(module);
  }
  return module;
}
