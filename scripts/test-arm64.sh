#!/usr/bin/env bash
# test-arm64.sh [FOLDER]: builds the CPU's tests for aarch64 with clang, and runs them under qemu-user.
# Needs Debian. Its arm64 packages are unpacked into FOLDER (build/arm64), not installed.
set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
# shellcheck source=scripts/setup.sh
. "$root/scripts/setup.sh"

folder=$(realpath -m "${1:-$root/build/arm64}")
sysroot=$folder/sysroot
triple=aarch64-linux-gnu
tests=(base backend models train)

make_sysroot() {
  local file libraries apt=(apt-get -q -o APT::Architecture=arm64 -o APT::Architectures=arm64
    -o "Dir::State=$folder/apt" -o Dir::State::status=/dev/null -o "Dir::Cache=$folder/apt")
  mapfile -t libraries < <(packages_in 2 build test | cut -d '|' -f 1 | grep -e '-dev$')
  mkdir -p "$folder"/apt/{lists,archives}/partial "$sysroot/usr/lib"
  ln -sfn usr/lib "$sysroot/lib"
  ln -sfn usr/include "$sysroot/include" # where Ninja, shortening lib/.../../include, looks for headers
  "${apt[@]}" update
  "${apt[@]}" install -y --download-only --no-install-recommends g++ "${libraries[@]}"
  for file in "$folder"/apt/archives/*.deb; do
    dpkg-deb --fsys-tarfile "$file" | tar -x --keep-directory-symlink -C "$sysroot"
  done
  # Absolute links would lead to this machine's own libraries.
  find "$sysroot" -lname '/*' | while read -r file; do ln -sfn "$sysroot$(readlink "$file")" "$file"; done
  touch "$sysroot/complete"
}

have apt-get || die "the aarch64 libraries come from apt-get, which is missing"
install_packages build test arm64
[ -f "$sysroot/complete" ] || make_sysroot

# Debian's oneDNN takes its threads from libgomp.
PKG_CONFIG_SYSROOT_DIR=$sysroot PKG_CONFIG_LIBDIR=$sysroot/usr/lib/$triple/pkgconfig \
  cmake -S "$root" -B "$folder/build" -G Ninja \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_SYSROOT="$sysroot" \
  -DCMAKE_C_COMPILER=clang-19 -DCMAKE_C_COMPILER_TARGET=$triple \
  -DCMAKE_CXX_COMPILER=clang++-19 -DCMAKE_CXX_COMPILER_TARGET=$triple \
  -DCMAKE_{EXE,SHARED}_LINKER_FLAGS=-fuse-ld=lld \
  -DOpenMP_CXX_FLAGS=-fopenmp=libgomp -DOpenMP_CXX_LIB_NAMES=gomp \
  -DOpenMP_gomp_LIBRARY="$sysroot/usr/lib/$triple/libgomp.so.1" \
  -DCMAKE_FIND_ROOT_PATH_MODE_{INCLUDE,LIBRARY,PACKAGE}=ONLY -DCMAKE_FIND_ROOT_PATH_MODE_PROGRAM=NEVER \
  -DCMAKE_CROSSCOMPILING_EMULATOR="qemu-aarch64;-L;$sysroot"
cmake --build "$folder/build" --target "${tests[@]/%/_test}" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(cores)}"

export QEMU_CPU=${QEMU_CPU:-neoverse-n1} # NEON without SVE, as on Apple's chips
pattern=$(IFS='|' && echo "^(${tests[*]})\$")
exec ctest --test-dir "$folder/build" --output-on-failure --no-tests=error -j"$(cores)" -R "$pattern"
