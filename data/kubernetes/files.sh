# Serves the volume's files over standard input and output, with what GNU and BusyBox both have.
# A request is a line "TOKEN OPERATION A B", a line with the path, and for a write or a script A bytes.
# Its answer is the output, then TOKEN, the exit code, any error text, and TOKEN again.
export LC_ALL=C
echo $$ >/dev/shm/session

# Takes all A bytes even if it can't keep them, so that none is read as a request.
receive() {
  aside=${path%/*}/.${token#?}.tmp # Not the whole token, since an error may quote this name.
  head -c "$a" | {
    mkdir -p "${path%/*}/" && { [ "$b" = 0 ] || umask 077; } &&
      dd of="$aside" bs=65536 conv=fsync status=none || { cat >/dev/null; false; }
  } || return
  [ "$(stat -c %s "$aside")" = "$a" ] || return
  [ ! -d "$path" ] || { echo "Is a directory" >&2; false; }
}

serve() {
  case $operation in
    ping) ;;
    script) script=$(head -c "$a") && eval "$script" </dev/null ;;
    read) dd if="$path" bs=65536 iflag=skip_bytes,count_bytes skip="$a" count="$b" status=none ;;
    write) trap 'rm -f "$aside"' EXIT; receive && mv -f "$aside" "$path" ;;
    # A link appears with its whole content, and is exclusive on NFS too.
    create) trap 'rm -f "$aside"' EXIT; receive && ln "$aside" "$path" ;;
    *) false ;;
  esac
}

exec 3>&1
while read -r token operation a b && IFS= read -r path; do
  true >/dev/shm/session.used
  case $path in *\\*) path=$(printf '%b.' "$path"); path=${path%.} ;; esac
  errors=$(serve 2>&1 >&3)
  printf '%s%s %s%s' "$token" $? "$errors" "$token"
done
