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

[[ -f /app/rotate.sh ]] || fail "/app/rotate.sh is missing"
chmod 644 /app/rotate.sh

# Usage: check KEEP EXISTING_LOGS. Reads as nobody, since the script may have left links.
check() {
    local work n expected=
    work=$(mktemp -d) && cd "$work" || fail "cannot make a folder to test in"
    echo "log 0" >"my app.log"
    for ((n = 1; n <= $2; n++)); do echo "log $n" >"my app.log.$n"; done
    for ((n = 1; n <= $2 + 1 && n <= $1; n++)); do expected+="my app.log.$n:log $((n - 1))"$'\n'; done
    chown -R 65534 .
    as_nobody 20 bash /app/rotate.sh "$work/my app.log" "$1" </dev/null &>/dev/null
    [[ -f "my app.log" && ! -s "my app.log" ]] || fail "no empty log is left with KEEP=$1"
    [[ $(as_nobody 10 grep -r '' | head -c 4096 | sort) == "$(printf %s "$expected" | sort)" ]] ||
        fail "wrong logs with KEEP=$1"
}

check 3 1
check 1 1
check 11 11
pass "logs are rotated"
