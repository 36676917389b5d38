#!/bin/bash
set -euo pipefail

for pair in 9102:w-71c3 9104:w-0be8 9101:w-d456; do
    WORKER_ID=${pair#*:} setsid python3 /app/worker.py <<<"${pair%:*}" &>/dev/null &
done
for port in 9101 9102 9104; do
    until (: <>"/dev/tcp/127.0.0.1/$port") 2>/dev/null; do
        ((SECONDS < 120)) || exit 1
        sleep 0.2
    done
done
