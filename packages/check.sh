#!/usr/bin/env bash
# Fine-tunes a tiny model with an installed Temper, away from the checkout.
#   check.sh environment FOLDER   in a virtual environment that has it
#   check.sh SUITE PACKAGE        after installing a wheel or a .deb in a fresh root of that Debian release; needs root
set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
work=$(mktemp -d "${TMPDIR:-/var/tmp}/temper.XXXXXX") # /tmp may forbid a root's devices
trap 'find "$work" -xdev -delete' EXIT

copy_inputs() {
  cp -r "$root/tests/fixtures/tiny_llama/model" "$root/examples/home_commands.jsonl" "$root"/packages/smoke.* "$1"
}

if [ "$1" = environment ]; then
  copy_inputs "$work"
  (cd "$work" && sh smoke.sh "$2/bin/temper" && "$2/bin/python" smoke.py)
  exit
fi

chmod 755 "$work"
debs=$root/build/packages-debs
mkdir -p "$debs"
debootstrap --variant=minbase --cache-dir="$debs" "$1" "$work" >/dev/null
cp /etc/hosts "$work/etc"
mkdir "$work/check"
copy_inputs "$work/check"
cp "$2" "$work/check"

# The mount of /proc ends with the namespace.
inside() {
  unshare --pid --fork --mount-proc="$work/proc" chroot "$work" \
    env -i PATH=/usr/sbin:/usr/bin HOME=/root DEBIAN_FRONTEND=noninteractive sh -ec "cd /check; $1"
}
inside 'apt-get update -qq'
install='apt-get install -qq -y --no-install-recommends -o Dpkg::Use-Pty=0 -o Dpkg::Options::=--force-unsafe-io'
case $2 in
  *.whl)
    inside "$install python3-venv >/dev/null; python3 -m venv /venv; /venv/bin/pip install --no-index ./*.whl"
    temper=/venv/bin/temper
    inside "sh smoke.sh $temper; /venv/bin/python smoke.py"
    ;;
  *)
    inside "$install ./*.deb >/dev/null"
    temper=temper
    inside "sh smoke.sh $temper"
    ;;
esac
if inside 'ldconfig -p' | grep -E 'libdnnl|libfmt|libhwy|libyaml-cpp|libmpi'; then
  echo "the root has these libraries of the build's, so it proves nothing" >&2
  exit 1
fi
inside "$install openmpi-bin >/dev/null"
inside "sh smoke.sh $temper mpirun --allow-run-as-root --oversubscribe --bind-to none -n 2"
echo "$(basename "$2") works on $1, without MPI and with it"
