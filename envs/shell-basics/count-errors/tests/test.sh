#!/bin/bash
export LC_ALL=C
reward=/logs/verifier/reward.txt
echo 0 >"$reward"

pass() { echo 1 >"$reward"; echo "pass: $1"; exit 0; }
fail() { echo "fail: $1"; exit 0; }

[[ -f /app/answer.txt ]] || fail "/app/answer.txt is missing"
# read succeeds only if it stops before the end of the file: at a NUL byte or at the limit.
read -r -d '' -n 1024 answer </app/answer.txt && fail "/app/answer.txt is binary or too long"
[[ $answer == 57 ]] || fail "the count is wrong"
pass "the count is right"
