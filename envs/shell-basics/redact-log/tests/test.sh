#!/bin/bash
export LC_ALL=C
reward=/logs/verifier/reward.txt
echo 0 >"$reward"

pass() { echo 1 >"$reward"; echo "pass: $1"; exit 0; }
fail() { echo "fail: $1"; exit 0; }

[[ -f /app/support.log ]] || fail "/app/support.log is missing"
expected=$(</tests/expected.txt)
[[ $(head -c 65536 /app/support.log | tr '\0' '?') == "$expected" ]] || fail "/app/support.log is wrong"
pass "the log is safe to send"
