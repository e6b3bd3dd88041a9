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
      ! -path "$root/.ci" -prune -o -type f -print
  done | while IFS= read -r path; do echo "${path#"$root/"}"; done | sort -u
}

matching() { grep -E "$1" <<<"$files" || true; }

# check NAME LIST XARGS_ARGUMENTS...
check() {
  [ -n "$2" ] || return 0
  say "$1: $(grep -c . <<<"$2") to check"
  tr '\n' '\0' <<<"$2" | xargs -0 "${@:3}" || failed="$failed $1"
}

llvm_tool() { if have "$1-19"; then echo "$1-19"; else echo "$1"; fi; }

# clang-tidy sees a header through the sources that include it, and needs the flags that a source is built with.
# Most of its time goes to libraries' headers, so it reads each target's sources as one unit: this gives a line
# for each. A fuzzer stays alone, as does a source with flags of its own or that includes itself for Highway.
units_of() {
  local file target
  while IFS= read -r file; do
    target=$(grep -F -- "$file\"," build/lint/compile_commands.json | sed -n 's|.*CMakeFiles/\([^/]*\)\.dir/.*|\1|p;q')
    if [ -z "$target" ]; then
      say "clang-tidy skips $file, which this system does not build"
    elif grep -qE 'HWY_TARGET_INCLUDE|TEMPER_VERSION|TEMPER_MPI_FILE|temper::fuzz\(' "$file"; then
      echo "$file $file"
    else
      echo "$target $file"
    fi
  done <<<"$1" | awk '{ unit[$1] = unit[$1] " " $2 } END { for (key in unit) print unit[key] }' | awk '{ print NF, $0 }' |
    sort -rn | cut -d ' ' -f 3-
}

# tidy_unit CLANG_TIDY "SOURCE...". A unit that fails is read again one source at a time, and that decides,
# unless private names clash: CI builds these units too.
tidy_unit() {
  local tidy=("$1" -p build/lint --quiet --extra-arg=-Wno-unknown-warning-option --extra-arg=-fno-caret-diagnostics)
  # Templates that nothing uses, which are most of the libraries', are then not read.
  tidy+=(--extra-arg=-fdelayed-template-parsing --extra-arg=-Wno-delayed-template-parsing-in-cxx20)
  local unit others=() file report status=0
  read -r -a unit <<<"$2"
  for file in "${unit[@]:1}"; do others+=("--extra-arg=-include$PWD/$file"); done
  if [ "${#unit[@]}" -gt 1 ]; then
    report=$("${tidy[@]}" --checks=-bugprone-suspicious-include "${others[@]}" "${unit[0]}" 2>&1) && return
    echo "clang-tidy reads the sources beside ${unit[0]} singly, after: $(grep -m 1 error: <<<"$report")" >&2
    if grep -A 3 clang-diagnostic-error <<<"$report"; then status=1; fi
  fi
  for file in "${unit[@]}"; do "${tidy[@]}" "$file" || status=1; done
  return "$status"
}
export -f tidy_unit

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
[ -n "$cpp$shell$py" ] || die "no C++, shell or Python files in $*"

install_packages ${cpp:+format} ${sources:+build test tidy} ${kernels:+tidy} ${amd:+tidy} ${apple:+tidy} ${shell:+shell}
failed=
check clang-format "$cpp" "$(llvm_tool clang-format)" --dry-run --Werror
check shellcheck "$shell" shellcheck --external-sources
if [ -n "$py" ]; then
  prepare_python lint-python "$root/scripts/lint-requirements.txt" make_venv
  check ruff-check "$py" "$python" -m ruff check
  check ruff-format "$py" "$python" -m ruff format --check
  check mypy "$(grep -v '^tests/' <<<"$py" || true)" "$python" -m mypy
fi
if [ -n "$sources" ]; then
  # A folder of its own lists every source's flags, even where build/ compiles whole units.
  cmake -S . -B build/lint -G Ninja >/dev/null
  cmake --build build/lint --target embedded_text >/dev/null
  check clang-tidy "$(units_of "$sources")" -n 1 -P "$(cores)" bash -c 'tidy_unit "$@"' - "$(llvm_tool clang-tidy)"
fi
# No source compiles the kernels. They are read as NVIDIA's, whose inline assembly needs that target.
read -r -a constants <<<"$(sed -n 's|^// Constants, such as: ||p' src/backend/gpu/kernels/*.h | tr '\n' ' ')"
check clang-tidy-kernels "$kernels" -I {} -P "$(cores)" "$(llvm_tool clang-tidy)" --quiet \
  --extra-arg=-fno-caret-diagnostics tests/emulation/cuda/lint.h -- -x c++ -std=c++14 --target=nvptx64 \
  -I "$root" -I "$root/src" -I "$root/tests" "${constants[@]/#/-D}" '-DKERNEL_HEADER="{}"'
check clang-tidy-amd "$amd" -I {} "$(llvm_tool clang-tidy)" --quiet {} -- -x hip -std=c++14 --cuda-device-only \
  --offload-arch=gfx1100 -nogpuinc -nogpulib -I "$root/src"
check clang-tidy-apple "$apple" -I {} "$(llvm_tool clang-tidy)" --quiet {} -- -x c++ -std=c++14 \
  -I "$root/src" -I "$root/tests" -isystem "$root/tests/emulation/metal/include"
[ -z "$failed" ] || die "lint failed:$failed"
say "lint passed"
