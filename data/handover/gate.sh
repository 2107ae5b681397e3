# sh gate.sh BEFORE ENTRY CANCELLED COMMAND...
# Starts each process of a job that was queued behind the one in the folder BEFORE. It runs the command only
# if that one stopped at its time limit, and if the ledger's ENTRY, which is made here if need be, names this job.
before=$1 entry=$2 cancelled=$3
shift 3

is_ours() { grep -qsF "/${PF_ATTEMPT##*/}\"" "$1"; }

# Listing a folder makes an NFS client drop what it remembers of missing files.
ls "$before" "${entry%/*}" "${cancelled%/*}" >/dev/null
if [ -e "$before/at-limit" ] && [ ! -e "$before/stop.json" ] && [ ! -e "$cancelled" ]; then
  draft=$PF_ATTEMPT/.entry-$PF_NODE-$$
  sed "s/^ \"submitted\": [0-9.]*/ \"submitted\": $(date +%s)/" "$before/successor.json" >"$draft" &&
    is_ours "$draft" && ln "$draft" "$entry" 2>/dev/null
  rm -f "$draft"
fi
if is_ours "$entry"; then exec "$@"; fi
echo "The job before this one didn't stop at its time limit, or another has taken over. Nothing was run."
