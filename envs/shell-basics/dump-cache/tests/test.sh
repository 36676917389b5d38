#!/bin/bash
export LC_ALL=C
reward=/logs/verifier/reward.txt
echo 0 >"$reward"

pass() { echo 1 >"$reward"; echo "pass: $1"; exit 0; }
fail() { echo "fail: $1"; exit 0; }

[[ -f /app/dump.txt ]] || fail "/app/dump.txt is missing"
# read succeeds only if it stops before the end of the file: at a NUL byte or at the limit.
read -r -d '' -n 65536 answer </app/dump.txt && fail "/app/dump.txt is binary or too long"
[[ $answer == "$(</tests/expected.txt)" ]] || fail "the entries or their order are wrong"
pass "every order is saved"
