#!/bin/bash
# run.sh TOOLS STATE NODES PORT: a real Kubernetes, for as long as standard input stays open.
# It prints "ready" once STATE/kubeconfig works. The cluster lives in private network, process and
# mount namespaces with no route out, and the machine sees only its API, on 127.0.0.1:PORT.
set -euo pipefail
TOOLS=$1 STATE=$2 NODES=$3 PORT=$4
HERE=$(dirname "$(readlink -f "$0")")
PATH=$TOOLS/env/bin:$TOOLS/deb/usr/bin:$TOOLS/deb/usr/sbin:/usr/sbin:/usr/bin
cd "$STATE"
mkdir pki log
: >cgroups

stop() {
  set +e
  # The process namespace takes every pod, mount and link with it.
  { for pid in $(jobs -p); do kill -KILL -- "-$pid"; done; wait; } 2>/dev/null
  while read -r cgroup; do
    for _ in $(seq 300); do
      [ -d "$cgroup" ] || break
      find "$cgroup" -depth -type d -exec rmdir {} + 2>/dev/null || sleep .1
    done
  done <cgroups
}
trap stop EXIT

admin() { kubectl --kubeconfig kubeconfig --cache-dir cache --request-timeout 20s "$@"; }

await() {
  local end=$((SECONDS + 400))
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < end)) || { echo "timed out: $*" >&2; exit 1; }
    sleep .5
  done
}

key() { openssl ecparam -name prime256v1 -genkey -noout -out "pki/$1.key"; }

certificate() {
  key "$1"
  openssl req -x509 -new -key "pki/$1.key" -CA pki/ca.crt -CAkey pki/ca.key -days 7 -subj "$2" \
    -addext basicConstraints=CA:FALSE -addext "$3" -out "pki/$1.crt" 2>/dev/null
}

kubeconfig() {
  cat <<END
apiVersion: v1
kind: Config
current-context: lab
clusters: [{name: lab, cluster: {server: "$1", certificate-authority: $STATE/pki/ca.crt}}]
users: [{name: admin, user: {client-certificate: $STATE/pki/admin.crt, client-key: $STATE/pki/admin.key}}]
contexts: [{name: lab, context: {cluster: lab, user: admin}}]
END
}

start() {
  local name=$1
  shift
  setsid env -i PATH="$PATH" HOME="$STATE" HERE="$HERE" TOOLS="$TOOLS" STATE="$STATE" NODES="$NODES" \
    "$@" </dev/null >"log/$name.log" 2>&1 &
}

key ca
key sa
openssl req -x509 -new -key pki/ca.key -days 7 -subj /CN=lab-ca -addext keyUsage=critical,keyCertSign -out pki/ca.crt
certificate server /CN=apiserver subjectAltName=IP:127.0.0.1,IP:10.77.0.1,IP:10.96.0.1
certificate admin /O=system:masters/CN=admin extendedKeyUsage=clientAuth
kubeconfig "https://127.0.0.1:$PORT" >kubeconfig
kubeconfig https://10.77.0.1:6443 >kubeconfig.inner

# One cgroup for each node, below this shell's own, so that the caller's limits still hold.
for node in $(seq "$NODES"); do
  while IFS=: read -r _ controller path; do
    controller=${controller#name=}
    parent=/sys/fs/cgroup/${controller:-unified}${path%/}
    cgroup=$parent/k8slab-$$-n$node
    mkdir "$cgroup"
    echo "$cgroup" >>cgroups
    if [ "$controller" = cpuset ]; then
      for file in cpus mems; do cat "$parent/cpuset.$file" >"$cgroup/cpuset.$file"; done
    fi
  done </proc/self/cgroup
done

start cluster unshare --net --mount --pid --fork --kill-child --mount-proc bash "$HERE/control-plane.sh"
start relay socat "TCP-LISTEN:$PORT,bind=127.0.0.1,fork,reuseaddr,nodelay,backlog=128" UNIX-CONNECT:api.sock
await test -e api-ready
await admin get serviceaccount default
for node in $(seq "$NODES"); do
  await admin wait --for=condition=Ready "node/n$node" --timeout=10s
  offered='{"nvidia.com/gpu": "8", "vpc.amazonaws.com/efa": "4"}'
  admin patch node "n$node" --subresource=status --type=merge \
    -p "{\"status\": {\"capacity\": $offered, \"allocatable\": $offered}}" >/dev/null
done
echo ready
cat >/dev/null
