#!/bin/bash
# Gives a ParallelCluster node Docker, and switches on the enroot and Pyxis that its AMI carries.
# Runs as root once the node is configured. The argument is `head` or `compute`.
set -euo pipefail
examples=/opt/parallelcluster/examples
export DEBIAN_FRONTEND=noninteractive

add_package() {
    apt-get -o DPkg::Lock::Timeout=600 update
    apt-get -o DPkg::Lock::Timeout=600 install --yes "$1"
}

command -v docker >/dev/null || add_package docker.io
usermod --append --groups docker ubuntu

# enroot's hook gives a container the GPUs through this program.
if ! command -v nvidia-container-cli >/dev/null; then
    source=https://nvidia.github.io/libnvidia-container
    key=/usr/share/keyrings/libnvidia-container.asc
    curl --fail --silent --show-error --location --retry 5 --output "$key" "$source/gpgkey"
    echo "deb [signed-by=$key] $source/stable/deb/$(dpkg --print-architecture) /" \
        >/etc/apt/sources.list.d/libnvidia-container.list
    add_package libnvidia-container-tools
fi

# /run is emptied by a reboot, so systemd makes these.
printf 'd %s 1777 root root -\n' /var/enroot /run/enroot /run/pyxis >/etc/tmpfiles.d/enroot.conf
systemd-tmpfiles --create /etc/tmpfiles.d/enroot.conf
install -m 644 "$examples/enroot/enroot.conf" /etc/enroot/enroot.conf

# MPI programs in containers, such as nccl-tests, need this hook, and the hook needs scontrol.
ln -sf /usr/share/enroot/hooks.d/50-slurm-pmi.sh /etc/enroot/hooks.d/
ln -sf /opt/slurm/bin/scontrol /usr/local/bin/

# Ubuntu 24.04 denies enroot its user namespaces.
if [ -e /proc/sys/kernel/apparmor_restrict_unprivileged_userns ]; then
    echo kernel.apparmor_restrict_unprivileged_userns=0 >/etc/sysctl.d/90-enroot.conf
    sysctl --load /etc/sysctl.d/90-enroot.conf
fi

if [ "$1" = head ]; then
    install -d -o ubuntu -g ubuntu /fsx/ubuntu
    # The compute nodes mount /opt/slurm from here.
    install -m 644 "$examples/spank/plugstack.conf" /opt/slurm/etc/
    install -D -m 644 "$examples/pyxis/pyxis.conf" /opt/slurm/etc/plugstack.conf.d/pyxis.conf
    /opt/slurm/bin/scontrol reconfigure
fi
