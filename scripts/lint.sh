#!/usr/bin/env bash
# lint.sh [PATH...]: checks these files and folders, or the whole project. Every check runs, even after one fails.
set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
# shellcheck source=scripts/setup.sh
. "$root/scripts/setup.sh"

# Lists of files are text, a line for each, relative to the root.
files_under() {
  local path folder
  for path in "$@"; do
    [ -e "$path" ] || die "$path: no such file or folder"
    if [ -d "$path" ]; then folder=$path path=; else folder=$(dirname -- "$path") path=/${path##*/}; fi
    find "$(CDPATH='' cd -- "$folder" && pwd)$path" -type d \
      \( -path "$root/build*" -o -path "$root/runs" -o -path "$root/shared" -o -path "$root/.*" \) \
      ! -path "$root/.ci" ! -path "$root/.github*" -prune -o -type f -print
  done | while IFS= read -r path; do echo "${path#"$root/"}"; done | sort -u
}

matching() { grep -E "$1" <<<"$files" || true; }

# check NAME LIST XARGS_ARGUMENTS...
check() {
  [ -n "$2" ] || return 0
  say "$1: $(grep -c . <<<"$2") to check"
  tr '\n' '\0' <<<"$2" | xargs -0 "${@:3}" || failed="$failed $1"
}

# check_from_conda_forge PROGRAM VERSION LIST ARGUMENTS...: runs the program on each file.
check_from_conda_forge() {
  [ -n "$3" ] || return 0
  install_from_conda_forge "$1" "$1" "$2" </dev/null >&2
  [ ! -d "build/$1" ] || check "$1" "$3" -n 1 "build/$1/bin/$1" "${@:4}"
}

# first_of PROGRAM...: the first that is installed, or else the last.
first_of() {
  while [ $# -gt 1 ] && ! have "$1"; do shift; done
  echo "$1"
}

[ $# -gt 0 ] || set -- "$root"
files=$(files_under "$@")
cd "$root"
cpp=$(matching '\.(cpp|h)$')
sources=$(matching '\.cpp$')
kernels=$(matching '^src/backend/gpu/(kernels|cuda/prelude)/.*\.h$')
amd=$(matching '^src/backend/gpu/hip/prelude/' | sed 's|.*|tests/emulation/hip/lint.h|' | uniq)
apple=$(matching '^src/backend/gpu/metal/prelude/' | sed 's|.*|tests/emulation/metal/lint.h|' | uniq)
shell=$(matching '\.sh$|^run$|^\.ci/run$')
py=$(matching '\.py$')
workflows=$(matching '^\.github/workflows/')
ruby=$(matching '\.rb$')
[ -n "$cpp$shell$py$workflows$ruby" ] || die "no C++, shell, Python, Ruby or workflow files in $*"

install_packages ${cpp:+format python} ${sources:+build test tidy} ${kernels:+tidy} ${amd:+tidy} ${apple:+tidy} ${shell:+shell}
failed=
clang_tidy=$(first_of clang-tidy-22 clang-tidy-19 clang-tidy) # 22 leaves system headers alone, which halves its time
check clang-format "$cpp" "$(first_of clang-format-19 clang-format)" --dry-run --Werror
check layers "$(matching '^src/' | sed 's|/.*||' | uniq)" "$(system_python)" scripts/check_layers.py
check shellcheck "$shell" shellcheck --external-sources
check_from_conda_forge actionlint 1.7.12 "$workflows"
check_from_conda_forge ruby 4.0.6 "$ruby" -wc
if [ -n "$py" ]; then
  prepare_python lint-python "$root/scripts/lint-requirements.txt" make_venv
  check ruff-check "$py" "$python" -m ruff check
  check ruff-format "$py" "$python" -m ruff format --check
  check mypy "$(grep -v '^tests/' <<<"$py" || true)" "$python" -m mypy
fi
if [ -n "$sources" ]; then
  # A folder of its own lists every source's flags, even where build/ compiles whole units.
  cmake -S . -B build/lint -G Ninja -DCMAKE_UNITY_BUILD=OFF -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON >/dev/null
  cmake --build build/lint --target embedded_text >/dev/null
  check clang-tidy "$sources" "$(system_python)" scripts/tidy.py "$clang_tidy" "$(cores)"
fi
# No source compiles the kernels. They are read as NVIDIA's, whose inline assembly needs that target.
read -r -a constants <<<"$(sed -n 's|^// Constants, such as: ||p' src/backend/gpu/kernels/*.h | tr '\n' ' ')"
check clang-tidy-kernels "$kernels" -I {} -P "$(cores)" "$clang_tidy" --quiet \
  --extra-arg=-fno-caret-diagnostics tests/emulation/cuda/lint.h -- -x c++ -std=c++14 --target=nvptx64 \
  -I "$root" -I "$root/src" -I "$root/tests" "${constants[@]/#/-D}" '-DKERNEL_HEADER="{}"'
check clang-tidy-amd "$amd" -I {} "$clang_tidy" --quiet {} -- -x hip -std=c++14 --cuda-device-only \
  --offload-arch=gfx1100 -nogpuinc -nogpulib -I "$root/src"
check clang-tidy-apple "$apple" -I {} "$clang_tidy" --quiet {} -- -x c++ -std=c++14 \
  -I "$root/src" -I "$root/tests" -isystem "$root/tests/emulation/metal/include"
[ -z "$failed" ] || die "lint failed:$failed"
say "lint passed"
