# shellcheck shell=sh
# If $TEMPER_EMULATED_CHIP names a whole machine, turns it into that machine's chip and settings.

# machine CHIP NAME=VALUE...: each NAME goes without its TEMPER_EMULATED_, and a value that is set stays.
machine() {
  TEMPER_EMULATED_CHIP=$1
  shift
  for setting; do
    printenv "TEMPER_EMULATED_${setting%%=*}" >/dev/null || export "TEMPER_EMULATED_$setting"
  done
  # By name, since a path in LD_PRELOAD cannot have spaces.
  export LD_LIBRARY_PATH="${built:?}/machines/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
  export LD_PRELOAD="libhost_files.so${LD_PRELOAD:+:$LD_PRELOAD}"
}

mib=$((1 << 20))
gib=$((1 << 30))
case $TEMPER_EMULATED_CHIP in
  sandboxed-mac) machine apple MAC=sandboxed MACOS=26 GPU_CORES=40 ;;
  busy-mac) machine apple MEMORY=$((10923 * mib)) HOST_MEMORY=$((16 * gib)) HOST_AVAILABLE=$((3 * gib)) ;;
  strix-halo)
    machine gfx1151 MEMORY=$((62 * gib)) VRAM=$((512 * mib)) HOST_MEMORY=$((124 * gib)) HOST_AVAILABLE=$((120 * gib))
    ;;
  strix-halo-old-kernel)
    machine gfx1151 MEMORY=$((15872 * mib)) VRAM=$((96 * gib)) HOST_MEMORY=$((31 * gib)) HOST_AVAILABLE=$((10 * gib))
    ;;
  mi300-partitions)
    machine gfx942 AMD_GPUS=gfx942,gfx942,gfx942,gfx942,gfx942,gfx942,gfx942,gfx942 PARTITIONS=8 MEMORY=$((24 * gib))
    ;;
  dgx-spark) machine nvidia SM=121 MEMORY=$((120 * gib)) HOST_MEMORY=$((120 * gib)) HOST_AVAILABLE=$((110 * gib)) ;;
  wsl-nvidia) machine nvidia WSL=1 MAX_PINNED=$((500 * mib)) ;;
  wsl-amd) machine gfx1100 WSL=1 MAX_PINNED=$((500 * mib)) ;;
esac
