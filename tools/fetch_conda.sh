#!/bin/sh
# Usage: fetch_conda.sh FOLDER PACKAGE...
# Installs packages from conda-forge into the folder, unless that has been done. Needs a conda client, but no root.
set -eu

[ -e "$1/fetched" ] && exit 0
mkdir -p "$1"
prefix=$(cd "$1" && pwd)
shift
for client in micromamba mamba conda; do
  if command -v $client >/dev/null; then
    rm -rf "$prefix"
    $client create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@" &&
      touch "$prefix/fetched" && exit 0
  fi
done
exit 1
