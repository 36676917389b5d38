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

[[ -d /app/repo/.git ]] || fail "/app/repo/.git is missing"

# Only objects and branches move to a new repository: the policy's config could run programs.
work=$(mktemp -d)
cd "$work" || fail "cannot make a folder for the repository"
mkdir objects refs
echo "ref: refs/heads/main" >HEAD
mv /app/repo/.git/{objects,packed-refs} . 2>/dev/null
mv /app/repo/.git/refs/heads refs 2>/dev/null
rm -rf objects/info
chown -R 65534 .
chmod -R u+rwX .

as_nobody 30 git --git-dir=. for-each-ref --format='%(objectname) %(refname)' refs/heads 2>/dev/null |
    cmp -s - /tests/branches.txt || fail "the branches or their tips are wrong"
as_nobody 30 git --git-dir=. fsck &>/dev/null || fail "the history is damaged"
pass "csv-export is back at its tip"
