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

[[ -f /app/wordfreq.sh ]] || fail "/app/wordfreq.sh is missing"
chmod 644 /app/wordfreq.sh
output=$(mktemp)

# Usage: check DESCRIPTION N TEXT EXPECTED
check() {
    as_nobody 20 bash /app/wordfreq.sh "$2" <<<"$3" >"$output" 2>/dev/null
    [[ $(head -c 4096 "$output") == "$4" ]] || fail "wrong output for $1"
}

check "mixed case" 2 $'Rain, RAIN and more rain.\nMore wind?' $'rain 3\nmore 2'
check "equal counts" 4 'pear fig plum apple fig pear kiwi' $'fig 2\npear 2\napple 1\nkiwi 1'
check "separators" 20 $'  ...it\'s x86_arm\n\n\tarm-it2s' $'arm 2\nit 2\ns 2\nx 1'
check "counts of several digits" 3 \
    "$(printf 'ash %.0s' {1..9}; printf 'elm\n%.0s' {1..104}; printf 'oak,%.0s' {1..23})" \
    $'elm 104\noak 23\nash 9'
check "a text without words" 5 '12 + 30 = 42' ''
pass "the output is right for every text"
