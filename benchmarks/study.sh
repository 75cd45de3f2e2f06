#!/bin/sh
# The study in docs/study.md. Plans, tables and charts go to build/study.
set -eu
mkdir -p build/study
cd build/study
study() {
    meshtwin tune "HuggingFaceTB/SmolLM2-$1" --max-kl "$2" --mesh 8x4 --output "tuned-$1.json" > "tune-$1.txt"
    meshtwin eval "HuggingFaceTB/SmolLM2-$1" --held-back --mesh 1x8 --mesh 8x4 --plot "study-$1.png" \
        --precision accuracy --precision performance --precision "tuned-$1.json" > "eval-$1.txt"
    tail -n 17 "eval-$1.txt"
}
study 135M 0.08
study 360M 0.05
