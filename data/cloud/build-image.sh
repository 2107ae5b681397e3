#!/bin/bash
# Builds the Dockerfile in this folder and imports it with enroot. It is shell because a node has no
# Python of ours until this image exists.
#   build-image.sh TARGET.sqsh TAG [ARGUMENT FOR docker build]...
set -euo pipefail
target=$1 tag=$2
shift 2

progress() {
    echo "@pretrain-flows {\"kind\": \"progress\", \"done\": $1, \"total\": 2, \"unit\": \"steps\", \"text\": \"$2\"}"
}

fail() {
    echo  # The last line of a tool may be unfinished, and belongs in the error.
    echo "@pretrain-flows {\"kind\": \"failure\", \"passing\": $1, \"cause\": \"$2\", \"message\": \"$3\"}"
    exit 1
}

for tool in docker enroot; do
    command -v $tool >/dev/null || fail false image "Building the image needs $tool on the node, and it isn't there."
done
as=()
if ! docker info >/dev/null 2>&1; then
    as=(sudo -n)
    sudo -n docker info >/dev/null 2>&1 || fail false image "Docker doesn't answer. Start it, and add your user to the docker group."
fi

scratch=$(mktemp -d)
aside=$target.$$.$RANDOM.tmp
trap 'rm -rf "$scratch" "$aside" 2>/dev/null || ${as[@]+"${as[@]}"} rm -rf "$scratch" "$aside"' EXIT
trap 'exit 143' TERM
docker=(${as[@]+"${as[@]}"} docker)

# Runs a step, and tells a dropped download, which is worth another try, from the other failures.
step() {
    local advice=$1
    shift
    "$@" 2>&1 | tee "$scratch/log" && return
    if tail -n 30 "$scratch/log" | grep -Eqi 'timed? ?out|connection reset|unexpected EOF|temporary failure|toomanyrequests|50[234] '; then
        fail true network "A download for the image broke off."
    fi
    fail false image "$advice"
}

if [ -n "${NGC_API_KEY:-}" ]; then
    # A config of its own, so that the key doesn't outlive the job.
    docker+=(--config "$scratch/docker")
    step "nvcr.io refused the key in ngc_key." \
        "${docker[@]}" login nvcr.io --username '$oauthtoken' --password-stdin < <(printf %s "$NGC_API_KEY")
    unset NGC_API_KEY
fi

progress 0 "building the image"
# From standard input, so that the job's folder, which holds its secrets, is no part of the context.
step "docker build failed. Check build_image against the log." "${docker[@]}" build --tag "$tag" "$@" - <Dockerfile

progress 1 "importing it with enroot"
mkdir -p "$(dirname "$target")"
step "enroot import failed. It needs room for the whole image in its temporary folder." \
    ${as[@]+"${as[@]}"} enroot import --output "$aside" "dockerd://$tag"
[ "$(head -c 4 "$aside")" = hsqs ] || fail false image "enroot left no squashfs file."

[ ! -e "${PF_SUCCESSOR:-}" ] || fail true superseded "A newer attempt has taken over, so this one stops."
sync "$aside"
mv -f "$aside" "$target"
mkdir -p "$PF_RECORDS"
cp record.json "$PF_RECORDS/.$$.tmp"
mv "$PF_RECORDS/.$$.tmp" "$PF_RECORDS/0.json"
