#!/bin/bash
export LC_ALL=C
reward=/logs/verifier/reward.txt
echo 0 >"$reward"

pass() { echo 1 >"$reward"; echo "pass: $1"; exit 0; }
fail() { echo "fail: $1"; exit 0; }

[[ -f /app/report.txt ]] || fail "/app/report.txt is missing"
expected="birch.iso corrupt
hazel.iso missing
hazel.iso.part unlisted
oak.iso corrupt
pine.iso missing"
[[ $(head -c 65536 /app/report.txt | tr '\0' '?') == "$expected" ]] || fail "/app/report.txt is wrong"
pass "every fault is reported"
