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

[[ $(git log --format=%s main) == $'Add a licence\nStart' ]] || fail "main has changed"
[[ $(git log -1 --format='%P %s' search) == "$(git rev-parse main) Add search" ]] ||
    fail "search is not one commit with that message on top of main"
expected=$'search:LICENCE:terms\nsearch:app.txt:app\nsearch:app.txt:use search'
expected+=$'\nsearch:search.txt:index\nsearch:search.txt:query'
[[ $(git grep '' search | head -c 4096) == "$expected" ]] || fail "wrong files"
pass "the branch is one tidy commit"
