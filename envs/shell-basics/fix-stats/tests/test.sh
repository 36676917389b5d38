#!/bin/bash
export LC_ALL=C
reward=/logs/verifier/reward.txt
echo 0 >"$reward"

# Usage: as_nobody SECONDS COMMAND... No file that the command writes can pass 4 MiB.
as_nobody() (
    ulimit -f 4096
    exec timeout -k 2 "$1" setpriv --reuid=65534 --regid=65534 --clear-groups --no-new-privs \
        env -i PATH=/usr/bin:/bin LC_ALL=C "${@:2}"
)

if [[ ! -f /app/stats.py ]]; then
    echo "fail: /app/stats.py is missing"
    exit 0
fi
work=$(mktemp -d)
chmod 755 "$work"
install -m 644 /app/stats.py /tests/probe.py "$work"

# One process for each function, so that a crash or a hang costs only its own half.
scores=(0 0.5 1)
right=0
for name in mean median; do
    as_nobody 40 python3 -I "$work/probe.py" "$work" "$name" \
        </tests/inputs.txt >"$work/$name.out" 2>/dev/null
    if cmp -s "$work/$name.out" "/tests/$name.txt"; then
        right=$((right + 1))
        echo "pass: $name is right"
    else
        echo "fail: $name is wrong"
    fi
done
echo "${scores[right]}" >"$reward"
