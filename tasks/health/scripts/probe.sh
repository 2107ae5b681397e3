#!/bin/sh
# Usage: probe.sh COMMAND...   Keeps NCCL's long log out of the results, but for the lines that explain them.
mkdir -p nccl
log="nccl/$PF_ELEMENT.$PF_NODE.${PF_LOCAL_RANK:-0}"
NCCL_DEBUG_FILE="$log.%p.txt" "$@"
code=$?
for file in "$log".*.txt; do
    [ -f "$file" ] || continue
    # A container's host name need not be the node's.
    grep -m 5 -E 'Using network|NCCL WARN' "$file" | sed "s/^[^ :]*:/$PF_NODE:/"
done
exit $code
