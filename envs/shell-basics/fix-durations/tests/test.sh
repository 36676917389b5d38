#!/bin/bash
export LC_ALL=C
reward=/logs/verifier/reward.txt
echo 0 >"$reward"

pass() { echo 1 >"$reward"; echo "pass: $1"; exit 0; }
fail() { echo "fail: $1"; exit 0; }

# Usage: as_nobody SECONDS COMMAND... No file that the command writes can pass 4 MiB.
as_nobody() (
    ulimit -f 4096
    exec timeout -k 2 "$1" setpriv --reuid=65534 --regid=65534 --clear-groups --no-new-privs \
        env -i PATH=/usr/bin:/bin LC_ALL=C "${@:2}"
)

[[ -f /app/durations.py ]] || fail "/app/durations.py is missing"
chmod 644 /app/durations.py
lines=$(printf '%s\n' 7s 45m 2d 1d12h5m09s 100h 0s 5 "3h 2m" 4x1s "" m)
expected=$(printf '%s\n' 7 2700 172800 129909 360000 0 invalid invalid invalid invalid invalid)
output=$(mktemp)
as_nobody 40 python3 -I /app/durations.py <<<"$lines" >"$output" 2>/dev/null
[[ $(head -c 4096 "$output") == "$expected" ]] || fail "some durations are wrong"
pass "every duration is right"
