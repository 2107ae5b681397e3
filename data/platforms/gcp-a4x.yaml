# Google Cloud A4X (4 GB200 on an Arm host), with NVLink within a subblock and RoCE between them.
extends: gcp-a4
gpu: GB200
gpus_per_node: 4
architecture: aarch64
nodes_per_domain: 18
env:
  NCCL_SOCKET_IFNAME: enp0s3,enp192s2
  GLOO_SOCKET_IFNAME: enp0s3,enp192s2
  # As Megatron-Bridge sets them, so that RDMA reaches a GPU through its link to the Grace CPU.
  NCCL_NET_GDR_LEVEL: PHB
  NCCL_NET_GDR_C2C: 1
# From Google's cluster-health-scanner, which has one figure for every pair.
floor: {bandwidth: 160, mib: 8192}
# Half of what a node's 1,600 Gbit/s can carry.
floor_across_domains: 100
