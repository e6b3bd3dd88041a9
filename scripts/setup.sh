# shellcheck shell=bash
# Installing and building, for ./run and lint.sh, which set $root. Nothing here reads standard input or
# writes to standard output: those belong to the command that runs afterwards.
: "${root:?}"

say() { echo "run: $*" >&2; }
die() { say "$@" && exit 1; }
have() { command -v "$1" >/dev/null 2>&1; }
system_python() { if [ "$(uname -s)" = Darwin ]; then echo python3.12; else echo python3; fi; }

# go_without WHY: for a tool that only some checks need. CI must run every check.
go_without() {
  if [ "${CI:-}" = true ]; then die "$1"; else say "$1; the checks that need it will be skipped"; fi
}

# cores [CGROUP_FOLDER]: those within the affinity and the container's quota, which older nproc ignores.
# shellcheck disable=SC2120 # only tests name the folder
cores() {
  local group=${1:-/sys/fs/cgroup}
  { cat "$group/cpu.max" || cat "$group/cpu/cpu.cfs_quota_us" "$group/cpu/cpu.cfs_period_us" || true; } 2>/dev/null |
    xargs echo "$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)" |
    awk '{ quota = $2 + 0 > 0 ? int(($2 + $3 - 1) / $3) : $1; print (quota < $1 ? quota : $1) }'
}

# packages_in COLUMN GROUP...: that column of packages.txt, each name once.
packages_in() {
  awk -v column="$1" -v groups=" ${*:2} " \
    'NF && index(groups, " " $1 " ") && $column != "-" && !seen[$column]++ { print $column }' \
    "$root/scripts/packages.txt"
}

# first_known PACKAGE...: the first that apt has, or else the last.
first_known() {
  while [ $# -gt 1 ] && [[ $(LC_ALL=C apt-cache policy "$1") != *'Candidate: '[0-9]* ]]; do shift; done
  echo "$1"
}

# shellcheck disable=SC2086 # a word for each choice
install_with_apt() {
  local choices missing=() chosen=() as_root=(env DEBIAN_FRONTEND=noninteractive)
  for choices in $(packages_in 2 "$@"); do
    case $(dpkg-query -W -f '${Status}\n' ${choices//|/ } 2>/dev/null) in
      *'ok installed'*) ;;
      *) missing+=("$choices") ;;
    esac
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  if [ "$(id -u)" != 0 ]; then
    have sudo || die "there is no sudo here; as root, run: apt-get update && apt-get install ${missing[*]%%|*}"
    as_root=(sudo "${as_root[@]}")
  fi
  say "installing with apt-get: ${missing[*]}"
  # One broken third-party source fails the update, although the lists that we need have arrived.
  "${as_root[@]}" apt-get update -q || say "apt-get update failed; going on with the package lists there are"
  for choices in "${missing[@]}"; do chosen+=("$(first_known ${choices//|/ })"); done
  "${as_root[@]}" apt-get install -q -y --no-install-recommends --no-remove "${chosen[@]}" ||
    die "apt-get could not install ${chosen[*]}; Debian 12, Ubuntu 24.04 and later have them"
}

install_with_brew() {
  local formula prefix missing=()
  xcode-select -p >/dev/null 2>&1 || die "Apple's command line tools are missing; run: xcode-select --install"
  have brew || die "Homebrew is missing, or is not on the PATH; see https://brew.sh"
  case $(sw_vers -productVersion) in
    1[0-4].*) say "warning: Homebrew has no bottles for macOS 14 or earlier, and may compile for hours; update to macOS 15 or later" ;;
  esac
  prefix=$(brew --prefix)
  for formula in $(packages_in 3 "$@"); do
    [ -d "$prefix/opt/$formula" ] || missing+=("$formula")
  done
  if [ ${#missing[@]} -gt 0 ]; then
    say "installing with Homebrew: ${missing[*]}"
    brew install "${missing[@]}" || die "Homebrew could not install ${missing[*]}"
  fi
  # Homebrew does not link these. They go last, so that Apple's compiler stays the default.
  export PATH="$PATH:$prefix/opt/llvm@19/bin"
  case " $* " in
    *' test '*) say "Homebrew has no RapidCheck: the property tests are left out unless CMAKE_PREFIX_PATH has a copy" ;;
  esac
}

# install_packages GROUP...
install_packages() {
  if [ "$(uname -s)" = Darwin ]; then
    install_with_brew "$@"
  elif have apt-get && have dpkg-query; then
    install_with_apt "$@"
  else
    say "installing nothing on this system. It needs what Debian calls: $(packages_in 2 "$@" | cut -d '|' -f 1 | xargs)"
  fi
} </dev/null >&2

is_configured() { [ -f "$root/build/build.ninja" ] || [ -f "$root/build/Makefile" ]; }
tests_are_on() { [ -f "$root/build/CTestTestfile.cmake" ] && cache_has TEMPER_TESTS:BOOL=ON; }
cache_has() { grep -qsx "$1" "$root/build/CMakeCache.txt"; }

# build_targets ON|OFF TARGET..., the first being TEMPER_TESTS.
build_targets() {
  local options=(-S "$root" -B "$root/build" "-DTEMPER_TESTS=$1")
  have cmake || die "cmake is missing"
  if [ ! -f "$root/build/CMakeCache.txt" ] && have ninja; then options+=(-G Ninja); fi
  if ! is_configured || ! cache_has "TEMPER_TESTS:BOOL=$1"; then cmake "${options[@]}"; fi
  cmake --build "$root/build" --target "${@:2}" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(cores)}"
} </dev/null >&2

build_program() {
  if tests_are_on; then build_targets ON temper; else build_targets OFF temper; fi
}

build_with_tests() {
  # A configuration that failed leaves its options in the cache, beside the old build files.
  tests_are_on || rm -f "$root/build/build.ninja" "$root/build/Makefile"
  build_targets ON "$@"
}

make_venv() { install_packages python && "$(system_python)" -m venv "$1"; }

# PyPI's PyTorch for Linux brings several GiB of CUDA libraries, and conda-forge has one without them.
make_torch_environment() {
  local torch
  torch=pytorch-cpu=$(sed -n 's/^torch==//p' "$2")
  if have micromamba; then
    create_from_conda_forge "$1" python=3.12 pip "$torch" && return
    say "micromamba failed; using PyPI's PyTorch instead"
    rm -rf "$1"
  fi
  make_venv "$1"
}

create_from_conda_forge() {
  say "installing ${*:2} from conda-forge into $1"
  micromamba create -y -q -p "$1" --override-channels -c conda-forge "${@:2}"
}

# create_python FOLDER REQUIREMENTS MAKER, the last being make_venv or make_torch_environment.
create_python() {
  "$3" "$1" "$2" || return
  say "installing with pip into $1: $(grep -v '^#' "$2" | xargs)"
  PIP_ROOT_USER_ACTION=ignore "$1/bin/python" -m pip install -q -r "$2"
}

# tool_in_cache NAME VERSION: a link, once that version of the tool is installed. CMakeLists.txt names the same cache.
tool_in_cache() { echo "${XDG_CACHE_HOME:-$HOME/.cache}/temper-dev/tools/${1##*/}-$2"; }

# provide NAME VERSION CREATE ARGS...: links build/NAME to a tool, which `CREATE FOLDER ARGS...` installs if the cache
# lacks it. Each installation has a folder of its own and is linked only when whole, so checkouts need no lock.
provide() {
  local link=$root/build/$1 tool folder
  tool=$(tool_in_cache "$1" "$2")
  mkdir -p "${tool%/*}" "${link%/*}"
  if [ ! -d "$tool" ]; then
    folder=$(mktemp -u "$tool.XXXXXX")
    "$3" "$folder" "${@:4}" || { rm -rf "$folder" && die "installing ${1##*/} failed"; }
    ln -sfn "$folder" "$tool"
  fi
  [ "$link" -ef "$tool" ] || { rm -rf "$link" && ln -s "$tool" "$link"; }
}

# prepare_python NAME REQUIREMENTS MAKER: sets $python to the interpreter of the environment build/NAME.
prepare_python() {
  provide "$1" "$(cksum <"$2" | cut -d ' ' -f 1)" create_python "$2" "$3"
  python=$root/build/$1/bin/python
} </dev/null >&2

# install_from_conda_forge NAME PACKAGE VERSION [BUILD], as build/NAME.
install_from_conda_forge() {
  if have micromamba || [ -d "$(tool_in_cache "$1" "$3")" ]; then
    provide "$1" "$3" create_from_conda_forge "$2=$3${4:+=$4}"
  else
    go_without "$2 comes from conda-forge, which needs micromamba on the PATH"
  fi
}

# The vendors' compilers, for tests/compilers.
prepare_compilers() {
  if [ "$(uname -sm)" != "Linux x86_64" ]; then
    go_without "the vendors' compilers are installed only on x86-64 Linux"
    return
  fi
  install_packages llvm
  (install_packages clang22) || go_without "this release has no clang-22"
  prepare_python compilers/nvrtc "$root/tests/compilers/requirements.txt" make_venv
  install_from_conda_forge compilers/rocm hip-runtime-amd 6.3.3
} </dev/null >&2

# For tests/verify. The variables name other installations.
prepare_llama_cpp() {
  [ -n "${TEMPER_LLAMA_CPP:-}" ] || install_from_conda_forge llama.cpp llama.cpp 9222 'cpu_*'
  [ -n "${TEMPER_OLLAMA:-}" ] || install_from_conda_forge ollama ollama 0.24.0 'cpu_*'
} </dev/null >&2

prepare_browser() {
  [ -n "${TEMPER_BROWSER:-}" ] || (install_packages browser) || go_without "Chromium could not be installed"
}

prepare_reference_python() {
  if [ -z "${TEMPER_PYTHON:-}" ]; then
    prepare_python verify-python "$root/tests/verify/requirements.txt" make_torch_environment
    return
  fi
  python=$(command -v "$TEMPER_PYTHON") || die "TEMPER_PYTHON: no such program: $TEMPER_PYTHON"
  case $python in /*) ;; *) python=$PWD/$python ;; esac
}

# All that `./run verify` needs besides the build.
prepare_outside_programs() {
  prepare_compilers
  prepare_llama_cpp
  prepare_browser
  prepare_reference_python
}
