#!/bin/bash
export LC_ALL=C
reward=/logs/verifier/reward.txt
echo 0 >"$reward"

pass() { echo 1 >"$reward"; echo "pass: $1"; exit 0; }
fail() { echo "fail: $1"; exit 0; }

[[ -f /app/server.py ]] || fail "/app/server.py is missing"
body=$(mktemp)
work=$(mktemp -d)
chmod 755 "$work"
install -m 644 /app/server.py /tests/stock.txt "$work"

# The template's own instance still holds port 8080.
port=8391
(
    ulimit -f 4096
    exec timeout -k 2 100 setpriv --reuid=65534 --regid=65534 --clear-groups --no-new-privs \
        env -i PATH=/usr/bin:/bin python3 -I "$work/server.py" "$port" "$work/stock.txt"
) </dev/null &>/dev/null &
server=$!
trap 'kill "$server" 2>/dev/null' EXIT
until (: <>"/dev/tcp/127.0.0.1/$port") 2>/dev/null; do
    kill -0 "$server" 2>/dev/null && ((SECONDS < 45)) || fail "the service does not start"
    sleep 0.2
done

# Usage: check TARGET STATUS [BODY]
check() {
    local status
    : >"$body"
    status=$(curl --silent --noproxy '*' --max-time 15 --max-filesize 65536 --output "$body" \
        --write-out '%{http_code}' "http://127.0.0.1:$port$1") || fail "no valid answer to $1"
    [[ $status == "$2" ]] || fail "status $status for $1"
    (($# == 2)) || printf %s "$3" | cmp -s - "$body" || fail "wrong body for $1"
}

check /items/spring 200 $'spring: 25\n'
check /items/pulley 200 $'pulley: 0\n'
check /items/ball%20bearing 200 $'ball bearing: 100\n'
check /items/d%C3%BCbel 200 $'dübel: 3\n'
check '/low?below=26' 200 $'dübel\ngasket\npulley\nspring\n'
check '/low?below=0' 200 ''
check '/low?below=few' 400
check /low 400
check /items/bolt 404
check /lower 404
pass "every answer is right"
