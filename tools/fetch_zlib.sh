#!/bin/sh
# Usage: fetch_zlib.sh FOLDER TARGET
# Puts libz.a and its headers from the system's apt sources into the folder, for a target such as aarch64-linux-gnu.
# Needs no root.
set -eu

[ -e "$1/libz.a" ] && exit 0
case $2 in
  x86_64-*mingw32) package=libz-mingw-w64-dev architecture=$(dpkg --print-architecture) part=x86_64-w64-mingw32 ;;
  x86_64-*linux-gnu) package=zlib1g-dev architecture=amd64 part=usr ;;
  aarch64-*linux-gnu) package=zlib1g-dev architecture=arm64 part=usr ;;
  *) exit 1 ;;
esac
command -v apt-get >/dev/null
mkdir -p "$1/apt/partial"
cd "$1/apt"
apt_get() {
  apt-get -qq -o Dir::State::Lists="$PWD" -o Dir::Cache="$PWD" -o Dir::State::Status=/dev/null -o Acquire::Retries=0 \
    -o APT::Architecture="$architecture" -o APT::Architectures="$architecture" -o APT::Sandbox::User="$(id -un)" "$@"
}
apt_get update
apt_get download $package
dpkg-deb --extract ./*.deb .
find usr -path "*$part/*" \( -name zlib.h -o -name zconf.h -o -name libz.a \) -exec cp {} .. \;
cd .. && rm -rf apt
