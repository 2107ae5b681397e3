# The first process of the helper pod. It ends once no flow is using the pod.
# A session keeps its process id in this file, and marks each request with a second one.
session=/dev/shm/session
trap 'exit 0' TERM
while sleep 2 & wait $!; do
  unused=$((${unused:-0} + 2))
  if [ -e "$session.used" ]; then rm -f "$session.used"; unused=0 orphaned=0; fi
  if read -r pid <"$session" && ! kill -0 "$pid"; then orphaned=$((${orphaned:-0} + 2)); fi 2>/dev/null
  # A flow that lost its network leaves a session that looks alive.
  [ "$unused" -lt 600 ] && [ "${orphaned:-0}" -lt 10 ] || exit 0
done
