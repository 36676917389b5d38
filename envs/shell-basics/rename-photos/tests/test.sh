#!/bin/bash
export LC_ALL=C
reward=/logs/verifier/reward.txt
echo 0 >"$reward"

pass() { echo 1 >"$reward"; echo "pass: $1"; exit 0; }
fail() { echo "fail: $1"; exit 0; }

[[ -d /app/photos ]] || fail "/app/photos is missing"
cd /app/photos || fail "cannot enter /app/photos"
expected="./old-harbour-3.jpg:photo 0
./-dawn.jpg:photo 1
./my.jpeg-notes.txt:photo 2
./done.jpg:photo 3
./two--cats.jpg:photo 4
./.hidden-one.jpg:photo 5"
# Each file's path, and what it holds.
[[ $(grep -ar '' . | head -c 65536 | sort) == "$(sort <<<"$expected")" ]] || fail "wrong files"
(($(find . -type f | wc -l) == $(wc -l <<<"$expected"))) || fail "there are other files too"
pass "every name is tidy"
