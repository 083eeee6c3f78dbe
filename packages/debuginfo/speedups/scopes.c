// Check and encode a scope's values, as _core/scopes.py does.

#include "speedups.h"

enum { LONGEST_SHOWN = 200 };  // As in _core/values.py.

// Append short, printable ASCII and a NUL, and return the end. NULL for anything else.
static char* put_text(char* at, PyObject* text) {
  if (!PyUnicode_CheckExact(text) || !PyUnicode_IS_COMPACT_ASCII(text) ||
      PyUnicode_GET_LENGTH(text) > LONGEST_SHOWN) {
    return NULL;
  }
  const Py_UCS1* characters = PyUnicode_1BYTE_DATA(text);
  for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(text); i++) {
    if (characters[i] < ' ' || characters[i] > '~') {
      return NULL;
    }
    *at++ = (char)characters[i];
  }
  *at = '\0';
  return at + 1;
}

// The same for an int of 64 bits.
static char* put_int(char* at, PyObject* number) {
  int overflow, count = 0;
  const long long value = PyLong_AsLongLongAndOverflow(number, &overflow);
  if (overflow) {
    return NULL;
  }
  char digits[20];
  unsigned long long rest = value < 0 ? -(unsigned long long)value : (unsigned long long)value;
  do {
    digits[count++] = (char)('0' + rest % 10);
  } while (rest /= 10);
  if (value < 0) {
    *at++ = '-';
  }
  while (count) {
    *at++ = digits[--count];
  }
  *at = '\0';
  return at + 1;
}

// None, if the case is not the usual one.
PyObject* make_scope(PyObject* type, PyObject* values) {
  if (state.declared == NULL || !PyDict_CheckExact(values)) {
    Py_RETURN_NONE;
  }
  enum { MOST = 512, LONGEST_PAIR = 2 * LONGEST_SHOWN + 3 };
  char buffer[MOST + LONGEST_PAIR], *at = buffer;
  PyObject *name, *value;
  for (Py_ssize_t position = 0; PyDict_Next(values, &position, &name, &value);) {
    if (at - buffer > MOST || !(at = put_text(at, name)) || PyUnicode_GET_LENGTH(name) == 0) {
      Py_RETURN_NONE;
    }
    const bool is_int = PyLong_CheckExact(value);
    *at++ = is_int ? 'i' : 's';
    if (!(at = is_int ? put_int(at, value) : put_text(at, value))) {
      Py_RETURN_NONE;
    }
    PyObject* wanted = PyDict_GetItemWithError(state.declared, name);
    if (wanted == NULL && PyErr_Occurred()) {
      return NULL;
    }
    if (wanted != NULL && wanted != (PyObject*)(is_int ? &PyLong_Type : &PyUnicode_Type)) {
      Py_RETURN_NONE;
    }
  }
  Entry* made = (Entry*)PyType_GenericAlloc((PyTypeObject*)type, 0);
  if (made != NULL) {
    made->_values = Py_NewRef(values);
    made->_plain = true;
    if (!(made->_encoded = PyBytes_FromStringAndSize(buffer, at - buffer))) {
      Py_CLEAR(made);
    }
  }
  return (PyObject*)made;
}
