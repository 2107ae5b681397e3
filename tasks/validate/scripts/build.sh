#!/bin/sh
# Usage: build.sh SOURCE TARGET   Builds nccl-tests with MPI, and puts all_reduce_perf at TARGET.
set -eu
source=$1 target=$2
mpicc=$(command -v mpicc) || { echo 'There is no mpicc on the PATH.' && exit 1; }
if [ -z "${MPI_HOME:-}" ]; then
    # Debian keeps Open MPI's headers far from mpicc.
    headers=$(mpicc --showme:incdirs 2>/dev/null | cut -d ' ' -f 1)
    MPI_HOME=$(dirname "${headers:-$(dirname "$mpicc")}")
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/source"
if [ -d "$source" ]; then
    cp -R "$source/." "$work/source"
else
    tar -xzf "$source" -C "$work/source" --strip-components=1
fi
make -C "$work/source" -j "$(nproc)" MPI=1 MPI_HOME="$MPI_HOME" BUILDDIR="$work/build"

mkdir -p "$(dirname "$target")"
aside=$(mktemp "$target.XXXXXX")
cp "$work/build/all_reduce_perf" "$aside"
chmod 755 "$aside"
mv "$aside" "$target"
