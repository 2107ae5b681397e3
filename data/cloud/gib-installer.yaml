# Copies Google's NCCL plugin onto each GPU node of a GKE cluster, from where the jobs' pods mount it.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: pretrain-flows-gib, namespace: kube-system}
spec:
  selector:
    matchLabels: {app: pretrain-flows-gib}
  template:
    metadata:
      labels: {app: pretrain-flows-gib}
    spec:
      nodeSelector: {cloud.google.com/gke-accelerator: {{ accelerator }}}
      tolerations: [{operator: Exists}]
      priorityClassName: system-node-critical
      hostNetwork: true
      volumes:
        - {name: plugin, hostPath: {path: {{ folder }}, type: DirectoryOrCreate}}
      initContainers:
        - name: install
          image: {{ image }}
          command: [sh, -ec, "/scripts/container_entry.sh install --install-nccl; cp -r /var/lib/gib/. /plugin"]
          securityContext: {privileged: true}
          volumeMounts: [{name: plugin, mountPath: /plugin}]
      containers:
        - {name: idle, image: "gke.gcr.io/pause:3.8"}
