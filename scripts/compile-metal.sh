#!/usr/bin/env bash
# compile-metal.sh FOLDER: gives Apple's compiler each kernel that `temper doctor --write-kernels FOLDER` wrote. It needs Xcode.
set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
# shellcheck source=scripts/setup.sh
. "$root/scripts/setup.sh"

[ $# = 1 ] || die "usage: compile-metal.sh FOLDER"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
touch "$work/empty.metal"

compiled=0 failed=
for folder in "$1"/*/; do
  kernels=("$folder"*.metal)
  [ -f "${kernels[0]}" ] || continue
  standard=$(sed -n '1s|^// ||p' "${kernels[0]}")
  # Without fast math, as in the driver.
  metal=(xcrun -sdk macosx metal "$standard" -fno-fast-math -c)
  if ! "${metal[@]}" "$work/empty.metal" -o "$work/empty.air"; then
    say "$folder is left out: this Xcode does not take $standard"
    continue
  fi
  say "$folder: ${#kernels[@]} kernels with $standard"
  compiled=$((compiled + ${#kernels[@]}))
  # Diagnostics name the kernel's source file, and not the variant.
  # shellcheck disable=SC2016 # for the inner shell
  printf '%s\0' "${kernels[@]}" |
    xargs -0 -n 1 -P "$(cores)" bash -c '"${@:1:$#-1}" "${!#}" -o "$0/$$.air" || { echo "failed: ${!#}" >&2 && exit 1; }' \
      "$work" "${metal[@]}" || failed="$failed $folder"
done
[ "$compiled" -gt 0 ] || die "no kernel in $1 was given to the compiler"
[ -z "$failed" ] || die "Apple's compiler refuses kernels in$failed"
