#!/bin/sh
# Installs Debian's packages for the cross-platform, browser and fuzz tests. It needs root unless they are all there.
set -eu
packages="wine wine64 qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross clang libclang-rt-dev lld chromium
          espeak-ng locales pkg-config time"
export DEBIAN_FRONTEND=noninteractive

dpkg --status $packages >/dev/null 2>&1 && exit 0
apt-get -qq update
apt-get -qq -y -o Dpkg::Options::=--force-unsafe-io install --no-install-recommends $packages >/dev/null
