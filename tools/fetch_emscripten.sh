#!/bin/sh
# Installs Emscripten with node, and for the tests TypeScript and esbuild, into the given folder. Where it cannot, it
# says so and succeeds: the tests of the browser's package are then skipped.

"$(dirname "$0")/fetch_conda.sh" "$1" emscripten=4.0.9 typescript=5.9.3 esbuild=0.28.0 ||
  echo "Emscripten could not be fetched from conda-forge, so the browser's package needs one that is on the PATH." >&2
