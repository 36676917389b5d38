#!/bin/bash
export LC_ALL=C
reward=/logs/verifier/reward.txt
echo 0 >"$reward"

pass() { echo 1 >"$reward"; echo "pass: $1"; exit 0; }
fail() { echo "fail: $1"; exit 0; }

[[ -d /app/inbox ]] || fail "/app/inbox is missing"
cd /app/inbox || fail "cannot enter /app/inbox"
expected="./2023/11/sales-2023-11-30.txt:report 20
./2024/01/audit 05.01.2024.txt:report 20
./2024/01/2024-01-09-notes.txt:report 20
./2023/11/12.11.2023.txt:report 14
./v1.2.3.txt:report 10
./readme.txt:report 10
./2024/06/q2 2024-06-30 final.txt:report 23"
# Each file's path, and what it holds.
[[ $(grep -ar '' . | head -c 65536 | sort) == "$(sort <<<"$expected")" ]] || fail "wrong files"
(($(find . -type f | wc -l) == $(wc -l <<<"$expected"))) || fail "there are other files too"
pass "every report is filed"
