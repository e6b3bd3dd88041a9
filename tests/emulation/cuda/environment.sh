# shellcheck shell=sh
# The user's own choice of NVRTC would make real cubins.
unset TEMPER_NVRTC
