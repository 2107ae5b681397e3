pull_secret: regcred
shm_size: 512Gi
nfs_server: null
nfs_path: null
volumes:
  nfs: {server: "${...nfs_server}", path: "${...nfs_path}"}
  hostPath: {path: null, type: Directory}
  persistentVolumeClaim: {claimName: null, subPath: null}
ib_resource_name: nvidia.com/hostdev
ib_count: "8"
ib_network_annotation: ""
dns_policy: null
namespace: ""
