#!/usr/bin/env bash
# macos-wheel.sh: builds a wheel that holds its Homebrew libraries into build/packages, and tries it. No Mac has run this yet.
set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
# shellcheck source=scripts/setup.sh
. "$root/scripts/setup.sh"

install_packages build python
prepare_python packages-python "$root/packages/requirements.txt" make_venv
tools=$(dirname "$python")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
out=$root/build/packages
rm -rf "$out"
mkdir -p "$out"

# Homebrew's libraries need the major version of macOS that they were installed on, and delocate checks that.
MACOSX_DEPLOYMENT_TARGET=$(sw_vers -productVersion | cut -d . -f 1).0
export MACOSX_DEPLOYMENT_TARGET
"$python" -m pip wheel --no-deps --wheel-dir "$work/built" "$root"
# MPI is never copied: it must be that of the user's mpirun.
"$tools/delocate-wheel" --exclude libmpi --wheel-dir "$work/repaired" "$work"/built/*.whl

"$tools/wheel" unpack --dest "$work/unpacked" "$work"/repaired/*.whl
notices=$(echo "$work"/unpacked/*/*.dist-info)/licenses/third-party
for formula in $(packages_in 3 build | grep -vxE 'cmake|ninja|pkgconf'); do
  mkdir -p "$notices/$formula"
  find "$(brew --prefix "$formula")/" -maxdepth 1 -type f \( -iname 'licen[cs]e*' -o -iname 'copying*' \) \
    -exec cp {} "$notices/$formula" \;
  brew info "$formula" >"$notices/$formula/README"
done
"$tools/wheel" pack --dest-dir "$out" "$work"/unpacked/*

make_venv "$work/venv"
"$work/venv/bin/pip" install --no-index "$out"/*.whl
TEMPER_DEVICE=cpu "$root/packages/check.sh" environment "$work/venv"
say "built and checked:"
ls "$out"/*
