#!/bin/bash
export LC_ALL=C
reward=/logs/verifier/reward.txt
echo 0 >"$reward"

pass() { echo 1 >"$reward"; echo "pass: $1"; exit 0; }
fail() { echo "fail: $1"; exit 0; }

# Only objects and refs are taken over, so no setting or hook of the policy's has a say.
[[ -d /app/repo/.git/objects ]] || fail "/app/repo is not a repository"
cd "$(mktemp -d)" && git init -q --bare . || fail "cannot make a repository to test in"
cp -r /app/repo/.git/{objects,refs} . && rm -rf objects/info refs/replace
[[ ! -f /app/repo/.git/packed-refs ]] || cp /app/repo/.git/packed-refs .
export GIT_NO_REPLACE_OBJECTS=1

[[ $(git log -1 --format=%s main^1) == "Be patient" ]] || fail "main's own history is lost"
[[ $(git log -1 --format=%s main^2) == "Go faster" ]] || fail "main is not a merge of faster"
[[ $(git ls-tree --name-only main) == $'NOTES\nsettings.ini' ]] || fail "wrong files"
expected=$'workers = 8\ntimeout = 120\nretries = 3\ncache = on'
[[ $(git show main:settings.ini | head -c 4096) == "$expected" ]] || fail "wrong settings"
pass "the branches are merged"
