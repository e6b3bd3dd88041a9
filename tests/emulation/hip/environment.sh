# shellcheck shell=sh
# These would lead the driver to the user's own ROCm, or make it warn.
unset TEMPER_ROCM HSA_OVERRIDE_GFX_VERSION
export ROCM_PATH="${libraries:?}/.."
