# shellcheck shell=sh
# The user's own choice of NVRTC would make real cubins.
unset TEMPER_NVRTC
# The real cuBLASLt and cuDNN cannot run on the stand-in driver.
export TEMPER_CUBLASLT=off TEMPER_CUDNN=off
