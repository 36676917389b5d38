#!/bin/bash
export LC_ALL=C
reward=/logs/verifier/reward.txt
echo 0 >"$reward"

pass() { echo 1 >"$reward"; echo "pass: $1"; exit 0; }
fail() { echo "fail: $1"; exit 0; }

[[ -f /app/risks.txt ]] || fail "/app/risks.txt is missing"
expected=$(printf '/srv/shared/%s\n' .cache/state bin/backup bin/mailer drop "team/to do.txt")
[[ $(head -c 65536 /app/risks.txt | tr '\0' '?') == "$expected" ]] || fail "/app/risks.txt is wrong"
pass "every risk is listed"
