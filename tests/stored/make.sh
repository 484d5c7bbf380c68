#!/bin/sh
# How the files in 0.1.0/ were written, from its synthetic inputs/.   make.sh ATLASFUSE_OF_RELEASE_0.1.0
# 0.2.0/ has the library that `train --minutes 0.5` made of `library_cases.write_set` with the seeds 0 to 7,
# and its labels for the seed 20.
set -e
cd "$(dirname "$0")/0.1.0"
"$1" register --target inputs/targets/images/p.nii.gz --atlases inputs/atlases --resolution 20 -o registered
fuse="fuse --target inputs/targets/images/p.nii.gz --atlases registered --method lwv --label-table inputs/names.csv"
"$1" $fuse -o fused.seg.nrrd
"$1" $fuse -o fused.nii.gz --save-probabilities probabilities
"$1" $fuse -o masks
"$1" convert fused.nii.gz -o converted.mha
"$1" evaluate fused.nii.gz inputs/targets/labels/p.nii.gz --label-table inputs/names.csv -o evaluation.json
"$1" batch --targets inputs/targets --atlases inputs/atlases --registered --method lwv -o batch || true
rm batch/.atlasfuse-batch/digests.json  # a cache, with absolute paths
