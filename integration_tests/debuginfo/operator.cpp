// Operators that report what the header reads. torch.ops calls them with the GIL released.

#include <torchkeel/debuginfo.h>

#include <ATen/Parallel.h>
#include <torch/library.h>

#include <future>

namespace di = torchkeel::debuginfo;

namespace {

// Code that knows only c10's slot.
std::string request_in_slot() {
  auto* info = c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::INFERENCE_CONTEXT);
  auto* request = dynamic_cast<di::InferenceContext*>(info);
  return request ? request->request_id + " " + request->model.value_or("-") : "none";
}

std::string published() {
  TORCH_CHECK(!PyGILState_Check(), "the operator holds the GIL");
  std::string inside;
  {
    di::InferenceContextGuard guard;
    inside = request_in_slot();
  }
  return inside + ", then " + request_in_slot();
}

std::optional<std::string> launched(std::string name) {
  std::promise<std::optional<std::string>> result;
  at::launch([&] { result.set_value(di::get_string(name)); });
  return result.get_future().get();
}

}  // namespace

TORCH_LIBRARY(debuginfo_cpp, m) {
  m.def("text", [](std::string name) { return di::get_string(name); });
  m.def("integer", [](std::string name) { return di::get_int(name); });
  m.def("real", [](std::string name) { return di::get_double(name); });
  m.def("flag", [](std::string name) { return di::get_bool(name); });
  m.def("remaining", []() { return di::inference_context().value().remaining(); });
  m.def("published", published);
  m.def("launched", launched);
}
