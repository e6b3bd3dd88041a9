#!/usr/bin/env bash
# bundle.sh WHEEL COMMIT FOLDER: makes a self-contained wheel and a .deb from the wheel that pip built at COMMIT.
set -euo pipefail
umask 022

root=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
built=$1 commit=$2 out=$3
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$out"

# unpack_with_libraries NAME EXCLUDED...: makes $work/NAME, the wheel's files with a copy of each library but these.
# MPI is never copied: it must be that of the user's mpirun.
unpack_with_libraries() {
  local excluded=('libmpi*' "${@:2}")
  auditwheel repair "${excluded[@]/#/--exclude=}" --wheel-dir "$work/$1.repaired" "$built"
  wheel unpack --dest "$work/$1.unpacked" "$work/$1.repaired"/*.whl
  mv "$work/$1.unpacked"/* "$work/$1"
}

# write_notices TREE FOLDER: the licences of the libraries in TREE, and of those that are compiled into the program.
write_notices() {
  local library package packages=(nlohmann-json3-dev libcli11-dev)
  packages+=("$(dpkg-query -S /usr/include/boost/version.hpp | cut -d : -f 1)")
  for library in "$1"/temper.libs/*; do
    library=$(basename "$library" | sed -E 's/-[0-9a-f]{8}\././') # without auditwheel's hash
    packages+=("$(dpkg-query -S "*/lib/*-linux-gnu/$library" | sed 's/:.*//;q')")
  done
  mkdir -p "$2"
  cp -rL /usr/share/common-licenses "$2"
  cat >"$2/README" <<'END'
Temper includes these Debian packages, each under the licence in the file of its name. Where that refers to
/usr/share/common-licenses, see the folder beside it. The shared libraries are in temper.libs, where they may be replaced;
only their names and search paths were changed. The source of each is the source package and version in brackets, at
https://snapshot.debian.org/package/

END
  for package in $(printf '%s\n' "${packages[@]}" | sort -u); do
    cp -L "/usr/share/doc/$package/copyright" "$2/$package"
    dpkg-query -W -f '${Package} (${source:Package} ${source:Version})\n' "$package" >>"$2/README"
  done
}

make_wheel() {
  unpack_with_libraries wheel
  write_notices "$work/wheel" "$(echo "$work"/wheel/*.dist-info)/licenses/third-party"
  wheel pack --dest-dir "$out" "$work/wheel"
}

# It has its own copy of the libraries whose names change between releases, so that it installs on later ones too.
# TLS stays the system's, which gets its security updates.
make_deb() {
  local tree=$work/debian/temper version depends
  local home=$tree/usr/lib/temper doc=$tree/usr/share/doc/temper
  unpack_with_libraries deb 'libcurl*' 'libcrypto*' 'libzstd*' 'libgomp*'
  mkdir -p "$tree/DEBIAN" "$tree/usr/bin" "$home" "$doc"
  cp -r "$work/deb/temper" "$work/deb/temper.libs" "$home"
  rm "$home"/temper/*.py "$home/temper/py.typed"
  ln -s ../lib/temper/temper/bin/temper "$tree/usr/bin/temper"
  git -C "$root" archive "$commit" README.md CHANGELOG.md LICENSE docs examples | tar -x --no-same-permissions -C "$doc"
  ln -s LICENSE "$doc/copyright"
  write_notices "$home" "$doc/third-party"

  version=$("$tree/usr/bin/temper" --version | cut -d ' ' -f 2)
  touch "$work/debian/control"
  depends=$(cd "$work" && dpkg-shlibdeps -O --warnings=0 "$home/temper/bin/temper" "$home"/temper.libs/*)
  cat >"$tree/DEBIAN/control" <<END
Package: temper
Version: $version
Architecture: $(dpkg --print-architecture)
Maintainer: $(git -C "$root" log -1 --format='%an <%ae>' "$commit")
Installed-Size: $(du -sk "$tree" | cut -f 1)
Depends: ${depends#shlibs:Depends=}, ca-certificates
Suggests: openmpi-bin
Section: science
Priority: optional
Description: fine-tunes and runs language and image models
 Temper trains LoRA and QLoRA adapters on an AMD or NVIDIA GPU, or on the CPU,
 and runs, serves and exports the results.
END
  dpkg-deb --root-owner-group --build "$tree" "$out"
}

make_wheel
make_deb
