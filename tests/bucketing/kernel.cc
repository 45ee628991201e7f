// An FFI kernel for the tests: each row's running sum, written twice over.
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

static ffi::Error RunningSums(ffi::BufferR2<ffi::F32> x, ffi::ResultBufferR2<ffi::F32> y) {
  const int64_t rows = x.dimensions()[0], columns = x.dimensions()[1];
  if (y->dimensions()[0] != rows || y->dimensions()[1] != 2 * columns) {
    return ffi::Error::InvalidArgument("wrong result shape");
  }
  for (int64_t i = 0; i < rows; ++i) {
    float sum = 0;
    for (int64_t j = 0; j < 2 * columns; ++j) {
      y->typed_data()[2 * i * columns + j] = sum += x.typed_data()[i * columns + j % columns];
    }
  }
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    running_sums, RunningSums,
    ffi::Ffi::Bind().Arg<ffi::BufferR2<ffi::F32>>().Ret<ffi::BufferR2<ffi::F32>>());
