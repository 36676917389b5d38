#!/bin/bash
export LC_ALL=C
reward=/logs/verifier/reward.txt
echo 0 >"$reward"

pass() { echo 1 >"$reward"; echo "pass: $1"; exit 0; }
fail() { echo "fail: $1"; exit 0; }

[[ -f /app/totals.txt ]] || fail "/app/totals.txt is missing"
expected=$(awk -F, 'NR > 1 && $NF != "cancelled" {
    name = $2 == "\"Bolt" ? "Bolt, Nut & Co" : $2 ~ /Blue/ ? "The \"Blue\" Shop" : $2
    total[name] += $(NF - 2) * $(NF - 1)
} END { for (name in total) printf "%s: %.2f\n", name, total[name] }' /app/orders.csv | sort -t: -k2 -rn)
[[ $(head -c 65536 /app/totals.txt | tr '\0' '?') == "$expected" ]] || fail "/app/totals.txt is wrong"
pass "every total is right"
