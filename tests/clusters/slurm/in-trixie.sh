#!/bin/bash
# Runs a command of this project under Debian 13, whose Slurm is 24.11 and needs a newer C library. Needs root.
#
#   in-trixie.sh .venv/bin/pytest -m slurm
#
# The system is built once under .tools/trixie. The command sees the project and its interpreter at their usual paths.
set -euo pipefail
project=$(cd "$(dirname "$0")/../../.." && pwd)
root=$project/.tools/trixie
packages=(slurmctld slurmd slurm-client slurmdbd munge mariadb-server openssh-server socat iproute2 procps
  libpmix-dev libsqlite3-0 libffi8 libbz2-1.0 libreadline8t64 python3-venv make g++)

if [ ! -e "$root/.built" ]; then
  command -v debootstrap >/dev/null || apt-get install -q -y debootstrap
  rm -rf "$root"
  debootstrap --variant=minbase trixie "$root"
  cp /etc/hosts "$root/etc/hosts"
  cp -r /etc/apt/apt.conf.d/. "$root/etc/apt/apt.conf.d"
  # The tests start the daemons themselves.
  printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$root/usr/sbin/policy-rc.d"
  DEBIAN_FRONTEND=noninteractive unshare --mount bash -ec '
    root=$1; shift
    for folder in /proc /dev; do mount --rbind "$folder" "$root$folder"; done
    chroot "$root" apt-get install -q -y --no-install-recommends "$@"' bash "$root" "${packages[@]}"
  # slurmdbd's first query fails with the client of MariaDB 11.8.9 (error 5027), so it gets this system's.
  cp --parents /usr/lib/*/libmariadb.so.3 "$root"
  touch "$root/.built"
fi

python=$("$project/.venv/bin/python" -c 'import sys; print(sys.base_prefix)')
[ "$python" != /usr ] || { echo "The venv must be of a Python outside /usr, such as pyenv's or uv's." >&2; exit 1; }
exec unshare --mount bash -ec '
  root=$1 project=$2 python=$3; shift 3
  mount --bind "$root" "$root"
  for folder in /proc /sys /dev; do mount --rbind "$folder" "$root$folder"; done
  for folder in /tmp "$python" "$project"; do mkdir -p "$root$folder"; mount --bind "$folder" "$root$folder"; done
  cp /etc/hosts "$root/etc/hosts"
  # Not chroot, which a process that enters the cluster'"'"'s mount namespace would leave.
  cd "$root"; mkdir -p .host; pivot_root . .host; umount -l /.host
  cd "$project"; exec "$@"' bash "$root" "$project" "$python" "$@"
