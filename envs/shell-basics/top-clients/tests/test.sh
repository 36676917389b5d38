#!/bin/bash
export LC_ALL=C
reward=/logs/verifier/reward.txt
echo 0 >"$reward"

pass() { echo 1 >"$reward"; echo "pass: $1"; exit 0; }
fail() { echo "fail: $1"; exit 0; }

[[ -f /app/top.txt ]] || fail "/app/top.txt is missing"
# read succeeds only if it stops before the end of the file: at a NUL byte or at the limit.
read -r -d '' -n 65536 answer </app/top.txt && fail "/app/top.txt is binary or too long"
[[ $answer == "$(</tests/expected.txt)" ]] || fail "the clients, their totals or their order are wrong"
pass "the five clients and their totals are right"
