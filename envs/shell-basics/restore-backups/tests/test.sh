#!/bin/bash
export LC_ALL=C
reward=/logs/verifier/reward.txt
echo 0 >"$reward"

pass() { echo 1 >"$reward"; echo "pass: $1"; exit 0; }
fail() { echo "fail: $1"; exit 0; }

[[ -d /app/restored ]] || fail "/app/restored is missing"
cd /app/restored || fail "cannot enter /app/restored"
expected="./index.html:index.html, version 10
./about.html:about.html, version 10
./css/main.css:css/main.css, version 2"
# Each file's path, and what it holds.
[[ $(grep -ar '' . | head -c 65536 | sort) == "$(sort <<<"$expected")" ]] || fail "wrong files"
(($(find . -type f | wc -l) == $(wc -l <<<"$expected"))) || fail "there are other files too"
pass "the site is as it was"
