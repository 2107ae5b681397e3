# Google Cloud A4 (8 B200) as the Cluster Toolkit sets it up, with the gIB plugin in /usr/local/gib.
gpu: B200
# Those of the Toolkit's own NCCL tests.
env:
  NCCL_NET: gIB
  NCCL_NET_PLUGIN: null
  NCCL_SOCKET_IFNAME: enp0s19,enp192s20
  GLOO_SOCKET_IFNAME: enp0s19,enp192s20
  PMIX_MCA_gds: ^ds12
mounts: [/usr/local/gib]
library_path: [/usr/local/gib/lib64]
mpi: pmi2
# From Google's cluster-health-scanner, whose figure is an average over sizes and so a lower bound here.
floor: {bandwidth: 250, mib: 8192}
network_fix: NCCL didn't load Google's gIB plugin. Check that the nodes have it in /usr/local/gib.
