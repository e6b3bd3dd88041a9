#!/usr/bin/env bash
# make.sh [SUITE...]: builds the last commit's wheel and .deb into build/packages, and tries each in a fresh root of
# these Debian releases (by default, this system's). A Mac makes only its wheel.
set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
# shellcheck source=scripts/setup.sh
. "$root/scripts/setup.sh"

[ "$(uname -s)" != Darwin ] || exec "$root/packages/macos-wheel.sh"
have dpkg-deb || die "the packages are built on Debian and macOS; elsewhere, \`pip wheel .\` makes a wheel for this machine"
install_packages build python packages
prepare_python packages-python "$root/packages/requirements.txt" make_venv
[ -z "$(git -C "$root" status --porcelain)" ] || say "changes that are not committed are left out"
commit=$(git -C "$root" rev-parse HEAD)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# pip caches the wheel that it builds from a commit, so the program is compiled once for all three.
say "installing $commit with pip, in a new environment"
make_venv "$work/venv"
"$work/venv/bin/pip" install --cache-dir "$work/cache" "git+file://$root@$commit"
built=$(find "$work/cache" -name 'temper-*.whl')
"$root/packages/check.sh" environment "$work/venv"

out=$root/build/packages
rm -rf "$out"
PATH=$(dirname "$python"):$PATH "$root/packages/bundle.sh" "$built" "$commit" "$out"

# shellcheck source=/dev/null
[ $# -gt 0 ] || set -- "$(. /etc/os-release && echo "$VERSION_CODENAME")"
as_root=()
[ "$(id -u)" = 0 ] || as_root=(sudo)
for suite in "$@"; do
  for package in "$out"/*.whl "$out"/*.deb; do "${as_root[@]}" "$root/packages/check.sh" "$suite" "$package"; done
done
say "built and checked:"
ls "$out"/*
