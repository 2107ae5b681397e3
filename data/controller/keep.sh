# sh keep.sh ORDER COMMAND...
# Starts the controller again when it dies, and gives up on one that keeps dying. The controller removes
# ORDER/starts once it has lived for a while. It exits 0 when it is no longer wanted, and 3 when it was replaced.
order=$1
shift
stopped='' child=''
trap 'stopped=1; kill -TERM $child 2>/dev/null' TERM

while [ -z "$stopped" ]; do
  echo >>"$order/starts"
  starts=$(($(wc -l <"$order/starts") + 0))
  # A disk that takes no line mustn't make this endless.
  here=$((${here:-0} + 1))
  [ "$starts" -gt 0 ] || starts=$here
  if [ "$starts" -gt 8 ]; then
    echo "The controller has died 8 times in a row, and isn't started again."
    "$@" --give-up
    [ -e "$order/ended" ] || echo "The controller kept dying." >"$order/ended"
    rm -f "$order"/*/secrets.sh
    exit 0
  fi
  sleep $((starts / 2))
  [ -z "$stopped" ] || break
  "$@" &
  child=$!
  wait $child
  code=$?
  [ -z "$stopped" ] || wait $child
  case $stopped$code in 0 | 3) exit $code ;; esac
  [ -n "$stopped" ] || echo "The controller died with exit code $code."
done
exit 143
