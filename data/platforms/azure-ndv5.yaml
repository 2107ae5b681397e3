# Azure ND H100 v5 and ND H200 v5, with InfiniBand. The values are those of Microsoft's HPC image, whose
# /etc/nccl.conf a container doesn't see.
gpu: H100
env:
  NCCL_TOPO_FILE: /opt/microsoft/ndv5-topo.xml
  NCCL_IB_PCI_RELAXED_ORDERING: 1
  NCCL_IGNORE_CPU_AFFINITY: 1
  NCCL_SOCKET_IFNAME: eth0
  CUDA_DEVICE_ORDER: PCI_BUS_ID
  UCX_TLS: tcp
  UCX_NET_DEVICES: eth0
  OMPI_MCA_coll_hcoll_enable: 0
mounts: [/opt/microsoft]
network_fix: >-
  The training image needs rdma-core for InfiniBand, and its container the devices in /dev/infiniband. Check that
  `ibv_devinfo` lists them there, and NCCL_IB_HCA.
