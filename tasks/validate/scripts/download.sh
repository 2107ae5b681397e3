#!/bin/sh
# Usage: download.sh URL TARGET   A job of its own, because on some sites only the login node is online.
set -eu
mkdir -p "$(dirname "$2")"
curl -fsSL --retry 2 --connect-timeout 20 -o download.part "$1"
mv download.part "$2"
