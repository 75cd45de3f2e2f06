#!/bin/sh
# The study in benchmarks/README.md. The plan, the tables and the chart go to build/study.
# opticks.txt is in the public domain: Isaac Newton, Opticks, fourth edition (1730), from Query 31, as transcribed by
# Suzanne Lybarger, Steve Harris, Josephine Paolucci and the Online Distributed Proofreading Team.
set -eu
text="$(pwd)/benchmarks/opticks.txt"
mkdir -p build/study
cd build/study
model=HuggingFaceTB/SmolLM2-135M-Instruct
score() {
    meshtwin eval "$model" --text-file "$text" --max-tokens 8194 --held-back "$@"
}
score --mesh 1x8 --mesh 8x4 --plot study.png --json > presets.json
meshtwin tune "$model" --text-file "$text" --max-tokens 2050 --max-kl 0.08 --mesh 8x4 --output tuned.json > tune.txt
score --mesh 8x4 --precision tuned.json --no-stand-in --json > tuned-scores.json
