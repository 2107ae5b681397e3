# Runs a user's command, and leaves the job's record if it succeeds: sh command.sh OUTPUT_PREFIX COMMAND...
# It needs only sh, so that it runs in any image.
here=$PWD
attempt=${PF_ATTEMPT##*/}
# Each attempt has a folder of its own, so nothing that a failed one wrote passes for a result.
export PF_OUTPUT="$1$attempt"
shift
mkdir -p "$PF_OUTPUT" "$PF_RECORDS" work finished && cd work || exit
while IFS= read -r file; do chmod +x "./$file"; done <"$here/executables"

# A program may exit with 0 when the scheduler stops it, and has then not finished.
child=
trap 'stopped=1; kill -TERM $child 2>/dev/null' TERM
stopped=
"$@" &
child=$!
wait $child
code=$?
if [ -n "$stopped" ]; then
  wait $child
  exit 143
fi
[ $code = 0 ] || exit $code

: >"$here/finished/$PF_NODE_RANK" || exit
[ "$PF_NODE_RANK" = 0 ] || exit 0
until [ "$(ls "$here/finished" | wc -l)" -ge "$PF_NODES" ]; do
  [ -z "$stopped" ] || exit 143
  sleep 1
done
[ -z "$stopped" ] || exit 143
# An attempt that was given up for lost may still be running.
[ ! -e "$PF_SUCCESSOR" ] || exit 75
{ cat "$here/record.start" && printf '%s"}\n' "$attempt"; } >"$PF_RECORDS/.$attempt" &&
  mv "$PF_RECORDS/.$attempt" "$PF_RECORDS/0.json"
