// Read the values of torchkeel.debuginfo's scopes from a C++ operator, without the GIL.
//
//   namespace di = torchkeel::debuginfo;
//
//   at::Tensor my_op(const at::Tensor& x) {
//     if (auto request = di::inference_context()) {
//       TORCH_CHECK(!request->expired(), "request ", request->request_id, " is past its deadline");
//     }
//     std::optional<int64_t> step = di::get_int("step");
//     ...
//   }
//
// Header only, C++17. It needs Python's headers for a few macros, and links against torch alone.
//
// Python copies its values into torch's thread-local state, which torch hands to backward threads,
// at::launch and jit::fork. The copy is made of tuples and bytes that never change, and of flags
// that are set once. The state keeps them alive, so reading them needs no lock. at::parallel_for
// does not hand that state on: read before the loop.

#pragma once

#include <Python.h>

#include <ATen/ThreadLocalPythonObjects.h>
#include <c10/util/Exception.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <cmath>
#include <cstdint>
#include <ctime>
#include <limits>
#include <locale>
#include <memory>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>

namespace torchkeel::debuginfo {

namespace detail {

inline std::optional<std::string_view> find_in(PyObject* bytes, std::string_view name) {
  std::string_view rest(PyBytes_AS_STRING(bytes), static_cast<size_t>(PyBytes_GET_SIZE(bytes)));
  while (!rest.empty()) {  // name NUL tag text NUL
    const size_t name_end = rest.find('\0');
    const size_t value_end = rest.find('\0', name_end + 1);
    if (rest.substr(0, name_end) == name) {
      return rest.substr(name_end + 1, value_end - name_end - 1);
    }
    rest.remove_prefix(value_end + 1);
  }
  return std::nullopt;
}

// The flags are memoryviews of one byte, which another thread or process sets.
inline bool any_is_set(PyObject* flags) {
  for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(flags); ++at) {
    PyObject* flag = PyTuple_GET_ITEM(flags, at);
    if (*static_cast<const volatile char*>(PyMemoryView_GET_BUFFER(flag)->buf)) {
      return true;
    }
  }
  return false;
}

// A value is a one-letter tag and its text; the innermost scope with that name has it.
inline std::optional<std::string_view> find(std::string_view name) {
  using Tls = at::impl::ThreadLocalPythonObjects;
  static const std::string key = "tk.debuginfo.1";
  if (!Tls::contains(key)) {
    return std::nullopt;
  }
  const auto& held = Tls::get(key);
  PyObject* link = held->ptr(&held->pyinterpreter());
  for (; PyTuple_Check(link); link = PyTuple_GET_ITEM(link, 1)) {
    if (auto value = find_in(PyTuple_GET_ITEM(link, 0), name)) {
      return value;
    }
  }
  // What this thread or process inherited counts until its scope ends.
  for (Py_ssize_t at = 0; PyList_Check(link) && at < PyList_GET_SIZE(link); ++at) {
    PyObject* group = PyList_GET_ITEM(link, at);
    auto value = find_in(PyTuple_GET_ITEM(group, 0), name);
    if (value && !any_is_set(PyTuple_GET_ITEM(group, 1))) {
      return value;
    }
  }
  return std::nullopt;
}

// The same, where None counts as absent and a tag outside `tags` is an error.
inline std::optional<std::string_view> find(
    std::string_view name, std::string_view tags, const char* wanted) {
  const auto value = find(name);
  if (!value || value->front() == 'n') {
    return std::nullopt;
  }
  TORCH_CHECK_TYPE(
      tags.find(value->front()) != std::string_view::npos,
      "key '", name, "': the value should be ", wanted, ", found another type");
  return value;
}

// The clock of Python's time.monotonic().
inline double monotonic_seconds() {
  timespec now{};
#ifdef __APPLE__
  clock_gettime(CLOCK_UPTIME_RAW, &now);
#else
  clock_gettime(CLOCK_MONOTONIC, &now);
#endif
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) * 1e-9;
}

}  // namespace detail

// Each reader returns a copy of the innermost value, or nullopt if there is none or it is None.
// A value of another type throws c10::TypeError, which names the key. Secret keys are readable.

// UTF-8.
inline std::optional<std::string> get_string(std::string_view name) {
  const auto value = detail::find(name, "sx", "a str");
  if (!value) {
    return std::nullopt;
  }
  if (value->front() == 's') {
    return std::string(value->substr(1));
  }
  std::string text;  // It has a NUL in it, and so came as hex.
  for (size_t at = 1; at + 1 < value->size(); at += 2) {
    text.push_back(static_cast<char>(std::stoi(std::string(value->substr(at, 2)), nullptr, 16)));
  }
  return text;
}

inline std::optional<int64_t> get_int(std::string_view name) {
  const auto value = detail::find(name, "i", "an int of 64 bits");
  if (!value) {
    return std::nullopt;
  }
  return std::stoll(std::string(value->substr(1)));
}

inline std::optional<double> get_double(std::string_view name) {
  const auto value = detail::find(name, "fi", "a float");
  if (!value) {
    return std::nullopt;
  }
  const std::string text(value->substr(1));
  if (text.find('n') != std::string::npos) {  // inf, -inf or nan
    return std::stod(text);
  }
  std::istringstream stream(text);
  stream.imbue(std::locale::classic());  // The process's locale may want a decimal comma.
  double number = 0;
  stream >> number;
  return number;
}

inline std::optional<bool> get_bool(std::string_view name) {
  const auto value = detail::find(name, "b", "a bool");
  if (!value) {
    return std::nullopt;
  }
  return *value == "b1";
}

// Python's InferenceContext.
struct InferenceContext : c10::DebugInfoBase {
  std::string request_id;
  std::optional<std::string> model;
  std::optional<std::string> version;
  std::optional<double> deadline;  // Seconds, on the clock of Python's time.monotonic().

  // Seconds until the deadline: negative after it, and infinite if there is none.
  double remaining() const {
    return deadline ? *deadline - detail::monotonic_seconds()
                    : std::numeric_limits<double>::infinity();
  }

  bool expired() const {
    return remaining() <= 0;
  }
};

// The value of INFERENCE_CONTEXT.
inline std::optional<InferenceContext> inference_context() {
  auto request_id = get_string("inference_context.request_id");
  if (!request_id) {
    return std::nullopt;
  }
  InferenceContext context;
  context.request_id = std::move(*request_id);
  context.model = get_string("inference_context.model");
  context.version = get_string("inference_context.version");
  context.deadline = get_double("inference_context.deadline");
  return context;
}

// While it lives, c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::INFERENCE_CONTEXT) returns the
// present InferenceContext. With no request it changes nothing. Keep it on an operator's stack: the
// profiler shares that slot's stack, so the guard must not outlive the call.
class InferenceContextGuard {
 public:
  InferenceContextGuard() : guard_(c10::DebugInfoKind::INFERENCE_CONTEXT, present()) {}

 private:
  static std::shared_ptr<c10::DebugInfoBase> present() {
    auto context = inference_context();
    return context ? std::make_shared<InferenceContext>(std::move(*context)) : nullptr;
  }

  c10::DebugInfoGuard guard_;
};

}  // namespace torchkeel::debuginfo
