# shellcheck shell=sh
# These would lead the driver to the user's own ROCm, or make it warn.
unset TEMPER_ROCM HSA_OVERRIDE_GFX_VERSION
export ROCM_PATH="${libraries:?}/.."
# The stand-in for hipBLASLt would keep the portable kernels from being tested, so it must be asked for.
if [ -n "${TEMPER_EMULATED_LIBRARIES:-}" ]; then
  export TEMPER_HIPBLASLT="$libraries/libhipblaslt.so.1"
else
  export TEMPER_HIPBLASLT=off
fi
