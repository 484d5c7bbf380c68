#!/usr/bin/env bash
# Label one patient.   patient.sh SCAN ATLASES OUTPUT_FOLDER
set -euo pipefail
scan=$1 atlases=$2 out=$3

atlasfuse segment --target "$scan" --atlases "$atlases" --work "$out/work" \
  --report "$out/report.html" -o "$out/labels.nii.gz"
