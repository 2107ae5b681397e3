# A Kubernetes cluster with GPU nodes and a volume that all of them share.
# Make it ready with `pretrain-flows setup --cluster cluster.yaml`, or only try it with `check`.
kind: kubernetes
kubeconfig: ~/.kube/config   # leave it out when the flow itself runs in a pod
namespace: default
container:
  image: nvcr.io/nvidia/pytorch:25.06-py3
  # pull_secret: regcred
# ngc_key: env:NGC_API_KEY   # makes the pull secret for you; also block:NAME or file:PATH
helper_image: busybox:1.37   # spares the pod that reads the volume a pull of the large image
volumes:
  - {claim: shared, mount: /shared}   # ReadWriteMany; or {nfs: "server:/export", ...} or {host_path: /fsx, ...}
workdir: /shared/runs
python: python3
gpus_per_node: 8
# platform: aws-p6-b200                     # the GPUs, for the plan, and their network's variables
# devices: {vpc.amazonaws.com/efa: 32}      # or {rdma/rdma_shared_device_a: 1} for InfiniBand
# security_context: {capabilities: {add: [IPC_LOCK]}}
# node_selector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
# queue: research                           # a Kueue LocalQueue
# train_as: pytorchjob                      # or trainjob; each needs its Kubeflow operator
# local_disk: /mnt/nvme                     # training reads its tokens from each node's own disk
