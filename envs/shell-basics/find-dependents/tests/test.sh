#!/bin/bash
export LC_ALL=C
reward=/logs/verifier/reward.txt
echo 0 >"$reward"

pass() { echo 1 >"$reward"; echo "pass: $1"; exit 0; }
fail() { echo "fail: $1"; exit 0; }

[[ -f /app/answer.txt ]] || fail "/app/answer.txt is missing"
expected=$(printf '%s\n' admin codec gallery imaging plugins shop thumbs)
[[ $(head -c 65536 /app/answer.txt | tr '\0' '?') == "$expected" ]] || fail "/app/answer.txt is wrong"
pass "those are its dependents"
