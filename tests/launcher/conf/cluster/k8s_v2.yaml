_target_: nemo_launcher.core.v2.config_k8s.K8sClusterConfig
namespace: research
pull_secret: regcred
scheduler: runai-scheduler
dns_policy: ClusterFirst
ib_interfaces: {annotation: ib-net, resources: {nvidia.com/hostdev: 4}}
volumes:
  workspace: {mount_path: /shared, persistent_volume_claim: {claim_name: nemo}}
  dshm: {mount_path: /dev/shm, empty_dir: {medium: Memory, size_limit: 64Gi}}
