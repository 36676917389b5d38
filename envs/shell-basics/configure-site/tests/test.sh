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

[[ -f /app/site.ini ]] || fail "/app/site.ini is missing"
chmod 644 /app/site.ini
as_nobody 100 python3 -I /app/site_server.py /app/site.ini </dev/null &>/dev/null &
until (: <>/dev/tcp/127.0.0.1/8200) 2>/dev/null; do
    kill -0 $! 2>/dev/null && ((SECONDS < 45)) || fail "the server does not listen on port 8200"
    sleep 0.2
done

get() { curl --silent --fail --noproxy '*' --max-time 15 "http://127.0.0.1:8200$1"; }
[[ $(get /page.txt) == "the public page" ]] || fail "/ does not serve the public pages"
[[ $(get /docs/page.txt) == "the manual page" ]] || fail "/docs/ does not serve the manual"
for route in $(grep -o '^/[^ =:]*' /app/site.ini | head -20); do
    for path in page.txt private/page.txt site/private/page.txt srv/site/private/page.txt; do
        [[ $(get "$route$path") != *private* ]] || fail "$route gives a private page away"
    done
done
pass "the site is served"
