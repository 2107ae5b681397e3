# AWS p6-b200.48xlarge (8 B200), with EFA. The container or the host needs libfabric and the aws-ofi-nccl plugin.
extends: aws-p5
gpu: B200
env:
  # The plugins that know Blackwell choose the safe protocols by themselves, and the floor counts on that.
  NCCL_PROTO: null
topology_files: []
# From ParallelCluster's tests, which measured 631.
floor: {bandwidth: 570, mib: 1024}
