#!/bin/sh
# Installs Debian's packages for the cross-platform, browser and fuzz tests, if it may. It never fails: a test whose
# tool is missing is skipped, and says so.
packages="wine wine64 qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross clang libclang-rt-dev lld locales time chromium"
export DEBIAN_FRONTEND=noninteractive

dpkg --status $packages >/dev/null 2>&1 && exit 0
[ "$(id -u)" = 0 ] && timeout 120 apt-get -qq update &&
  timeout 400 apt-get -qq -y -o Dpkg::Options::=--force-unsafe-io install --no-install-recommends $packages >/dev/null ||
  echo "These packages could not be installed, so the tests that need them will be skipped: $packages" >&2
