#pragma once

#include <memory>

#include "backend/gpu/library.h"
#include "backend/gpu/module/module_driver.h"
#include "system/shared_library.h"

// cuBLASLt for matrix products and cuDNN for attention.
namespace temper::gpu::cuda {

// For a driver from open(). TEMPER_CUBLASLT and TEMPER_CUDNN may each give a path, or be "off".
Libraries open_libraries(Driver& opened);

// An unusable library is an Error that says why.
std::shared_ptr<Library> open_cublas(const SharedLibrary& library, ModuleDriver& driver);
std::shared_ptr<Library> open_cudnn(const SharedLibrary& library, ModuleDriver& driver,
                                    int driver_major_version);

bool suits_cublas(const ops::Op& op);
bool suits_cudnn(const ops::Op& op);

// 91400 is "9.14.0".
std::string dotted_version(size_t version);

}  // namespace temper::gpu::cuda
