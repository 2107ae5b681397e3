# Azure ND A100 v4, with InfiniBand. Microsoft's HPC image holds the topology file.
gpu: A100
env:
  NCCL_TOPO_FILE: /opt/microsoft/ndv4-topo.xml
  NCCL_IB_PCI_RELAXED_ORDERING: 2
  NCCL_IB_TIMEOUT: 22
  NCCL_DEBUG: INFO
  UCX_IB_PCI_RELAXED_ORDERING: auto
  UCX_TLS: rc
  OMPI_MCA_pml: ucx
  OMPI_MCA_btl: ^openib
mounts: [/opt/microsoft]
# From NVIDIA's NeMo launcher.
floor: {bandwidth: 180, mib: 8192}
network_fix: >-
  The training image needs rdma-core for InfiniBand, and its container the devices in /dev/infiniband. Check that
  `ibv_devinfo` lists them there, and NCCL_IB_HCA.
