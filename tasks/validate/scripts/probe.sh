#!/bin/sh
# Usage: probe.sh COMMAND...   Keeps NCCL's long log out of the results, but for the lines that explain them.
# The lines that start with "probe.sh" tell a probe that failed from one that was never launched.
[ "${PF_LOCAL_RANK:-0}" != 0 ] || echo "probe.sh began on $PF_NODE"
mkdir -p nccl
log="nccl/$PF_ELEMENT.$PF_NODE.${PF_LOCAL_RANK:-0}"
NCCL_DEBUG_FILE="$log.%p.txt" "$@"
code=$?
case $code in 0 | 137 | 143) ;; *) echo "probe.sh ended by itself on $PF_NODE" ;; esac
for file in "$log".*.txt; do
    [ -f "$file" ] || continue
    # A container's host name need not be the node's.
    grep -m 5 -E 'Using network|NCCL WARN' "$file" | sed "s/^[^ :]*:/$PF_NODE:/"
done
exit $code
