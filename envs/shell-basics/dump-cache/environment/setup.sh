#!/bin/bash
set -euo pipefail

# The entries go through a pipe so that they never reach the disk.
entries() {
    local kinds=(order order session reorder) states=(paid packed shipped returned) seed=1414
    for ((i = 0; i < 70; i++)); do
        seed=$((seed * 16807 % 2147483647))
        printf '%s:%04d=%s ref=%08x\n' \
            "${kinds[seed / 10 % 4]}" $((1000 + i * 3797 % 9000)) "${states[seed / 1000 % 4]}" "$seed"
    done
}
entries | setsid python3 /app/cache.py &>/var/log/cache.log &

until (: <>/dev/tcp/127.0.0.1/7070) 2>/dev/null; do
    if ((SECONDS > 90)); then
        echo "the cache did not start: $(</var/log/cache.log)" >&2
        exit 1
    fi
    sleep 0.2
done
