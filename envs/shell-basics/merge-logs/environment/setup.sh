#!/bin/bash
set -euo pipefail

mkdir logs
start=1714557600
for ((i = 0; i < 8; i++)); do
    echo "$((start + i * 2700 + 7)) request $i done" >>logs/api.log
    echo "$(TZ=UTC-2 date -d "@$((start + i * 1900 + 11))" +%FT%T%:z) query $i" >>logs/db.log
    echo "[$(TZ=UTC+5 date -d "@$((start + i * 3100 + 2))" -R)] job $i ran" >>logs/cron.log
done
