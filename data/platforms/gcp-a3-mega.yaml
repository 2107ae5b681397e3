# Google Cloud A3 Mega (8 H100) as the Cluster Toolkit sets it up, with GPUDirect-TCPXO.
gpu: H100
env:
  NCCL_NET_PLUGIN: null
  NCCL_SOCKET_IFNAME: enp0s12
  GLOO_SOCKET_IFNAME: enp0s12
  NCCL_FASTRAK_CTRL_DEV: enp0s12
  NCCL_FASTRAK_IFNAME: enp6s0,enp7s0,enp13s0,enp14s0,enp134s0,enp135s0,enp141s0,enp142s0
  NCCL_FASTRAK_NUM_FLOWS: 2
  NCCL_FASTRAK_USE_SNAP: 1
  NCCL_FASTRAK_USE_LLCM: 1
  NCCL_FASTRAK_LLCM_DEVICE_DIRECTORY: /dev/aperture_devices
  NCCL_FASTRAK_ENABLE_CONTROL_CHANNEL: 0
  NCCL_FASTRAK_ENABLE_HOTPATH_LOGGING: 0
  NCCL_FASTRAK_PLUGIN_ACCEPT_TIMEOUT_MS: 600000
  NCCL_CROSS_NIC: 0
  NCCL_PROTO: Simple,LL128
  NCCL_MIN_NCHANNELS: 4
  NCCL_BUFFSIZE: 8388608
  NCCL_NET_GDR_LEVEL: PIX
  NCCL_NVLSTREE_MAX_CHUNKSIZE: 131072
  NCCL_P2P_NET_CHUNKSIZE: 524288
  NCCL_P2P_PCI_CHUNKSIZE: 524288
  NCCL_P2P_NVL_CHUNKSIZE: 1048576
  NCCL_TUNER_PLUGIN: libnccl-tuner.so
  NCCL_TUNER_CONFIG_PATH: /var/lib/tcpxo/lib64/a3plus_tuner_config.textproto
  NCCL_SHIMNET_GUEST_CONFIG_CHECKER_CONFIG_FILE: /var/lib/tcpxo/lib64/a3plus_guest_config.textproto
mounts: [/var/lib/tcpxo/lib64]
library_path: [/var/lib/tcpxo/lib64]
mpi: pmi2
network_fix: NCCL didn't load Google's TCPXO plugin. Check that the nodes have it in /var/lib/tcpxo/lib64.
