#!/bin/bash
set -euo pipefail

levels=(INFO INFO INFO DEBUG DEBUG WARN ERROR)
messages=(
    "request served"
    "cache miss"
    "connection closed by peer"
    "upstream answered ERROR 503"
    "job queued"
    "slow query"
    "error budget recalculated"
)

seed=2718
for ((i = 0; i < 400; i++)); do
    seed=$((seed * 16807 % 2147483647))
    printf '2025-03-01T%02d:%02d:%02dZ %s %s\n' $((8 + i / 60)) $((i % 60)) $((seed % 60)) \
        "${levels[seed / 100 % ${#levels[@]}]}" "${messages[seed / 10000 % ${#messages[@]}]}"
done >service.log
