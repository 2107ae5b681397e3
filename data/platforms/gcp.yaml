# Google Cloud A3 Ultra (8 H200) as older Cluster Toolkits set it up, with the gIB plugin in /var/lib/gib.
gpu: H200
env:
  NCCL_NET: gIB
  NCCL_NET_PLUGIN: null
  NCCL_SOCKET_IFNAME: enp0s19,enp192s20
  NCCL_CROSS_NIC: 0
  NCCL_NET_GDR_LEVEL: PIX
  NCCL_P2P_NET_CHUNKSIZE: 131072
  NCCL_NVLS_CHUNKSIZE: 524288
  NCCL_IB_ADAPTIVE_ROUTING: 1
  NCCL_IB_QPS_PER_CONNECTION: 4
  NCCL_IB_TC: 52
  NCCL_IB_FIFO_TC: 84
  NCCL_TUNER_CONFIG_PATH: /var/lib/gib/configs/tuner_config.txtpb
  NCCL_SHIMNET_GUEST_CONFIG_CHECKER_CONFIG_FILE: /var/lib/gib/configs/guest_config.txtpb
  PMIX_MCA_gds: ^ds12
mounts: [/var/lib/gib]
library_path: [/var/lib/gib/lib64]
mpi: pmi2
# From Google's cluster-health-scanner, whose figure is an average over sizes and so a lower bound here.
floor: {bandwidth: 250, mib: 8192}
network_fix: NCCL didn't load Google's gIB plugin. Check that the nodes have it in /var/lib/gib.
