#pragma once

#include <memory>

#include "backend/gpu/library.h"
#include "system/shared_library.h"

// cuBLASLt for matrix products and cuDNN for attention.
namespace temper::gpu::cuda {

// For a driver from open(). TEMPER_CUBLASLT and TEMPER_CUDNN may each give a path, or be "off".
Libraries open_libraries(Driver& driver);

// An unusable library is an Error that says why.
std::shared_ptr<Library> open_cublas(const SharedLibrary& library, Driver& driver);
std::shared_ptr<Library> open_cudnn(const SharedLibrary& library, Driver& driver, int driver_major_version);

bool suits_cublas(const ops::Op& op);
bool suits_cudnn(const ops::Op& op);

inline char* address_of(BufferView view) { return static_cast<char*>(view.buffer) + view.offset; }
inline char* address_of(const Tensor& tensor) {
  return address_of(BufferView{tensor.buffer.get(), tensor.offset});
}

// 91400 is "9.14.0".
std::string dotted_version(size_t version);

}  // namespace temper::gpu::cuda
