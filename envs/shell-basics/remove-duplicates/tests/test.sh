#!/bin/bash
export LC_ALL=C
reward=/logs/verifier/reward.txt
echo 0 >"$reward"

pass() { echo 1 >"$reward"; echo "pass: $1"; exit 0; }
fail() { echo "fail: $1"; exit 0; }

cd /app/archive 2>/dev/null || fail "/app/archive is missing"
timeout 40 find . -printf '%y %p\n' | sort | cmp -s - /tests/listing.txt ||
    fail "the wrong files or folders remain"
timeout 40 sha256sum --check --status /tests/sha256sums.txt || fail "a file's contents changed"
pass "only the oldest copy of each file remains"
