#!/bin/sh
# Installs Emscripten with node, and for the tests TypeScript and esbuild, into the given folder. Needs no root. Without
# a conda client it says so and succeeds: the tests of the browser's package are then skipped.
set -eu

[ -e "$1/fetched" ] && exit 0
mkdir -p "$1"
prefix=$(cd "$1" && pwd)
for client in micromamba mamba conda; do
  if command -v $client >/dev/null; then
    rm -rf "$prefix"
    $client create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge emscripten=4.0.9 \
      typescript=5.9.3 esbuild=0.28.0 && touch "$prefix/fetched" && exit 0
  fi
done
echo "Emscripten could not be fetched from conda-forge, so the browser's package needs one that is on the PATH." >&2
