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

[[ -f /app/release.tar.gz ]] || fail "/app/release.tar.gz is missing"
work=$(mktemp -d)
chown 65534 "$work"
cd "$work" || fail "cannot make a folder to unpack into"

as_nobody 30 tar -xzp </app/release.tar.gz &>/dev/null || fail "the archive does not unpack"
timeout 30 find . -type d -printf '%y %p\n' -o -printf '%y %p %m\n' | sort |
    cmp -s - /tests/listing.txt || fail "the archive has the wrong paths or permissions"
timeout 30 sha256sum --check --status /tests/sha256sums.txt || fail "a file's contents changed"
pass "the archive holds exactly the files of the release"
