#!/usr/bin/env bash
# Rebuilds the `small` model into OUT/small. Needs `pip install -e '.[recipe]'`.
# usage: build.sh DATA OUT     DATA holds grid/, hdtf/ and noise/. A rerun continues where the last one stopped.
set -euo pipefail
here=$(dirname "$0") data=$(realpath "$1") out=$2
export OMP_NUM_THREADS=1  # Rounding depends on the thread count.

[ -e "$out/validation.csv" ] || python "$here/make_data.py" "$data" "$out"
# No face is found in a few of the degraded copies, so prepare exits with 1. train refuses an unfinished store.
for set in hdtf grid s1 validation; do
  mmfuse-asd prepare "$out/$set.csv" --videos "$out/videos" --out "$out/stores/$set" --model small --workers 1 || true
done

paths=("root=$out" "augment.noise=$data/noise" --resume)
mmfuse-asd train "$here/encoders.yaml" --out "$out/encoders" "${paths[@]}"
mmfuse-asd train "$here/train.yaml" --out "$out/small" "start_from=$out/encoders" "${paths[@]}"

# The same without ever seeing a missing stream, for the comparison in the model card.
mmfuse-asd train "$here/train.yaml" --out "$out/no-dropout" "start_from=$out/encoders" "${paths[@]}" \
  model.modality_dropout=null augment.splice.unseen=0 augment.splice.audio_gap=0
[ -e "$out/robustness" ] ||
  mmfuse-asd robustness "$out/stores/validation" --model "$out/small" --baseline "$out/no-dropout" --out "$out/robustness"
