#!/bin/bash
export LC_ALL=C
reward=/logs/verifier/reward.txt
echo 0 >"$reward"

pass() { echo 1 >"$reward"; echo "pass: $1"; exit 0; }
fail() { echo "fail: $1"; exit 0; }

[[ -f /app/answer.txt ]] || fail "/app/answer.txt is missing"
expected=$'k-18b6e3\nk-5e1d07\nk-c2a9f4'
[[ $(head -c 65536 /app/answer.txt | tr '\0' '?') == "$expected" ]] || fail "/app/answer.txt is wrong"
pass "every key is found"
