#pragma once

#include <memory>

#include "backend/gpu/library.h"
#include "backend/gpu/module/module_driver.h"
#include "backend/gpu/module/nccl.h"
#include "system/shared_library.h"

// cuBLASLt for matrix products, cuDNN for attention and NCCL for sums over GPUs.
namespace temper::gpu::cuda {

// For a driver from open(). TEMPER_CUBLASLT and TEMPER_CUDNN may each give a path, or be "off".
Libraries open_libraries(Driver& opened);

// An unusable library is an Error that says why.
std::shared_ptr<Library> open_cublas(const SharedLibrary& library, ModuleDriver& driver);
std::shared_ptr<Library> open_cudnn(const SharedLibrary& library, ModuleDriver& driver,
                                    int driver_major_version);

bool suits_cudnn(const ops::Op& op, const Chip& chip);

NcclCopies nccl_copies();

}  // namespace temper::gpu::cuda
