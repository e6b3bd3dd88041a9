# shellcheck shell=bash
# Installing and building, for ./run and lint.sh, which set $root. Nothing here reads standard input or
# writes to standard output: those belong to the command that runs afterwards.
: "${root:?}"

say() { echo "run: $*" >&2; }
die() { say "$@" && exit 1; }
have() { command -v "$1" >/dev/null 2>&1; }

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

install_with_apt() {
  local choices missing=() as_root=(env DEBIAN_FRONTEND=noninteractive)
  for choices in $(packages_in 2 "$@"); do
    # shellcheck disable=SC2086 # a word for each choice
    case $(dpkg-query -W -f '${Status}\n' ${choices//|/ } 2>/dev/null) in
      *'ok installed'*) ;;
      *) missing+=("${choices%%|*}") ;;
    esac
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  if [ "$(id -u)" != 0 ]; then
    have sudo || die "there is no sudo here; as root, run: apt-get update && apt-get install ${missing[*]}"
    as_root=(sudo "${as_root[@]}")
  fi
  say "installing with apt-get: ${missing[*]}"
  # One broken third-party source fails the update, although the lists that we need have arrived.
  "${as_root[@]}" apt-get update -q || say "apt-get update failed; going on with the package lists there are"
  "${as_root[@]}" apt-get install -q -y --no-install-recommends --no-remove "${missing[@]}" ||
    die "apt-get could not install ${missing[*]}; Debian 12, Ubuntu 24.04 and later have them"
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

make_venv() {
  install_packages python
  if [ "$(uname -s)" = Darwin ]; then python3.12 -m venv "$1"; else python3 -m venv "$1"; fi
}

# PyPI's PyTorch for Linux brings several GiB of CUDA libraries, and conda-forge has one without them.
make_torch_environment() {
  local torch
  torch=pytorch-cpu=$(sed -n 's/^torch==//p' "$2")
  if have micromamba; then
    say "installing $torch from conda-forge into $1"
    micromamba create -y -q -p "$1" --override-channels -c conda-forge python=3.12 pip "$torch" && return
    say "micromamba failed; using PyPI's PyTorch instead"
    rm -rf "$1"
  fi
  make_venv "$1"
}

# prepare_python NAME REQUIREMENTS MAKER: sets $python to the interpreter of build/NAME, which the function
# MAKER creates anew whenever the requirements have changed.
prepare_python() {
  local folder=$root/build/$1
  python=$folder/bin/python
  if [ -x "$python" ] && cmp -s "$2" "$folder/requirements.txt"; then return; fi
  rm -rf "$folder"
  "$3" "$folder" "$2"
  say "installing with pip into $folder: $(grep -v '^#' "$2" | xargs)"
  PIP_ROOT_USER_ACTION=ignore "$python" -m pip install -q -r "$2"
  cp "$2" "$folder/requirements.txt"
} </dev/null >&2

# install_from_conda_forge WHAT FOLDER PACKAGE VERSION [BUILD], into build/FOLDER.
install_from_conda_forge() {
  local folder=$root/build/$2
  if [ -f "$folder/installed-$4" ]; then return; fi
  if ! have micromamba; then
    say "$1 comes from conda-forge: put micromamba on the PATH to have it installed"
    return
  fi
  say "installing $3=$4 from conda-forge into $folder"
  rm -rf "$folder"
  micromamba create -y -q -p "$folder" --override-channels -c conda-forge "$3=$4${5:+=$5}"
  touch "$folder/installed-$4"
}

# The vendors' compilers for tests/compilers, whose checks say so if one is missing.
prepare_compilers() {
  if [ "$(uname -sm)" != "Linux x86_64" ]; then
    say "the vendors' compilers are installed only on x86-64 Linux"
    return
  fi
  install_packages llvm
  (install_packages clang22) || say "going on without clang-22, which not every release has"
  prepare_python compilers/nvrtc "$root/tests/compilers/requirements.txt" make_venv
  install_from_conda_forge "AMD's hipRTC" compilers/rocm hip-runtime-amd 6.3.3
} </dev/null >&2

# For tests/verify, whose checks say so if one is missing. The variables name other installations.
prepare_llama_cpp() {
  [ -n "${TEMPER_LLAMA_CPP:-}" ] || install_from_conda_forge llama.cpp llama.cpp llama.cpp 9222 'cpu_*'
  [ -n "${TEMPER_OLLAMA:-}" ] || install_from_conda_forge Ollama ollama ollama 0.24.0 'cpu_*'
} </dev/null >&2

prepare_browser() {
  [ -n "${TEMPER_BROWSER:-}" ] || (install_packages browser) || say "going on without Chromium, which not every release has"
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
