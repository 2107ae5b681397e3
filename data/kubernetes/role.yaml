# All that pretrain-flows needs. `pretrain-flows setup` applies it, and so does
#   kubectl apply --namespace NAMESPACE -f role.yaml
# To run it as yourself, bind the Role to your own user in place of the service account.
apiVersion: v1
kind: ServiceAccount
metadata: {name: pretrain-flows}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: pretrain-flows}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, list, deletecollection]}
  # Only for `train_as: pytorchjob`.
  - {apiGroups: [kubeflow.org], resources: [pytorchjobs], verbs: [create, list, deletecollection]}
  # Only for `train_as: trainjob`.
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [create, list, deletecollection]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainingruntimes], verbs: [create, deletecollection]}
  # Only where nodes share NVLink domains.
  - {apiGroups: [resource.nvidia.com], resources: [computedomains], verbs: [create, deletecollection]}
  # Only for `queue`: why Kueue doesn't admit a job.
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [list]}
  - {apiGroups: [""], resources: [pods], verbs: [create, list, deletecollection]}
  # The helper pod reads and writes the volume. A WebSocket needs get, and from Kubernetes 1.35 create too.
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
  - {apiGroups: [""], resources: [services], verbs: [create, deletecollection]}
  # Only for `secrets` and `ngc_key`, and with get for `check` to find the pull secret.
  - {apiGroups: [""], resources: [secrets], verbs: [create, get, deletecollection]}
  # Why a pod doesn't start.
  - {apiGroups: [""], resources: [events], verbs: [list]}
  # Only for `check`.
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: pretrain-flows}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: pretrain-flows}
subjects: [{kind: ServiceAccount, name: pretrain-flows}]
---
# Nodes belong to no namespace, so these two are bound apart:
#   kubectl create clusterrolebinding pretrain-flows-nodes --clusterrole pretrain-flows-nodes \
#     --serviceaccount NAMESPACE:pretrain-flows
# This one is for validation, and to tell a pod that waits its turn from one that fits no node.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: pretrain-flows-nodes}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}
---
# Only for `validate --drain`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: pretrain-flows-drain}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
