# shellcheck shell=sh
# The user's own choice of NVRTC would make real cubins.
unset TEMPER_NVRTC
# The stand-ins for cuBLASLt and cuDNN would keep the portable kernels from being tested, so they must be asked for.
if [ -n "${TEMPER_EMULATED_LIBRARIES:-}" ]; then
  export TEMPER_CUBLASLT="${libraries:?}/libcublasLt.so.13" TEMPER_CUDNN="$libraries/libcudnn.so.9"
else
  export TEMPER_CUBLASLT=off TEMPER_CUDNN=off
fi
