#!/bin/bash
export LC_ALL=C
reward=/logs/verifier/reward.txt
echo 0 >"$reward"

pass() { echo 1 >"$reward"; echo "pass: $1"; exit 0; }
fail() { echo "fail: $1"; exit 0; }

[[ -f /app/merged.log ]] || fail "/app/merged.log is missing"
line() { TZ=UTC printf '%(%FT%TZ)T %s\n' $((1714557600 + $1)) "$2"; }
expected=$(for ((i = 0; i < 8; i++)); do
    line $((i * 2700 + 7)) "api request $i done"
    line $((i * 1900 + 11)) "db query $i"
    line $((i * 3100 + 2)) "cron job $i ran"
done | sort)
[[ $(head -c 65536 /app/merged.log | tr '\0' '?') == "$expected" ]] || fail "/app/merged.log is wrong"
pass "the logs are merged"
