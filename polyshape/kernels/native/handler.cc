// What the library exports: the kernel as a handler of XLA's FFI, and a few functions for ctypes.
#include <algorithm>
#include <string>

#include "kernel.h"
#include "workspace.h"
#include "xla/ffi/api/ffi.h"

namespace polyshape {
namespace {

namespace ffi = xla::ffi;

Type TypeOf(ffi::DataType type) {
  // In the order of Type.
  constexpr ffi::DataType kTypes[] = {ffi::F32, ffi::PRED, ffi::BF16, ffi::F16,
                                      ffi::S8,  ffi::U8,   ffi::S32};
  const auto found = std::find(std::begin(kTypes), std::end(kTypes), type);
  Require(found != std::end(kTypes), "an operand has a type that it does not take");
  return static_cast<Type>(found - kTypes);
}

Buffer BufferOf(const ffi::AnyBuffer& buffer) {
  const auto dims = buffer.dimensions();
  return {buffer.untyped_data(), TypeOf(buffer.element_type()), dims.begin(),
          static_cast<int64_t>(dims.size())};
}

Sizes SizesOf(const ffi::Buffer<ffi::S32>& vector) {
  const auto dims = vector.dimensions();
  Require(dims.size() == 1 || dims.size() == 2, "the true sizes have the wrong rank");
  return {vector.typed_data(), dims.size() == 2 ? dims[0] : 1, dims.back()};
}

ffi::Error Handle(ffi::ThreadPool threads, std::string_view plans, ffi::Buffer<ffi::S32> sizes,
                  ffi::RemainingArgs inputs, ffi::RemainingRets outputs) {
  try {
    std::vector<Buffer> buffers;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const auto input = inputs.get<ffi::AnyBuffer>(i);
      Require(input.has_value(), "an operand is not an array");
      buffers.push_back(BufferOf(*input));
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      auto output = outputs.get<ffi::AnyBuffer>(i);
      Require(output.has_value(), "a result is not an array");
      buffers.push_back(BufferOf(**output));
    }
    const Pool pool{threads.num_threads(),
                    [&](std::function<void()> work) { threads.Schedule(std::move(work)); }};
    RunKernel(plans, std::move(buffers), inputs.size(), SizesOf(sizes), pool);
  } catch (const Invalid& error) {
    return ffi::Error::InvalidArgument(std::string("A polyshape kernel cannot run: ") +
                                       error.what() + ".");
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "A polyshape kernel is out of memory.");
  }
  return ffi::Error::Success();
}

}  // namespace
}  // namespace polyshape

#define EXPORTED extern "C" __attribute__((visibility("default")))

EXPORTED XLA_FFI_Error* polyshape_kernel(XLA_FFI_CallFrame* frame) {
  namespace ffi = xla::ffi;
  static auto* handler = ffi::Ffi::Bind()
                             .Ctx<ffi::ThreadPool>()
                             .Attr<std::string_view>("plans")
                             .Arg<ffi::Buffer<ffi::S32>>()
                             .RemainingArgs()
                             .RemainingRets()
                             .To(polyshape::Handle)
                             .release();
  return handler->Call(frame);
}

EXPORTED int polyshape_ffi_version() { return XLA_FFI_API_MAJOR * 1000 + XLA_FFI_API_MINOR; }
EXPORTED const char* polyshape_isa() { return polyshape::CurrentIsa().name; }
EXPORTED int polyshape_select_isa(const char* name) { return polyshape::SelectIsa(name); }
EXPORTED void polyshape_trim() { polyshape::Workspace::Trim(); }
EXPORTED int64_t polyshape_spin(int64_t rounds) { return polyshape::CurrentIsa().spin(rounds); }
