#!/bin/bash
set -euo pipefail

seed=4242
next() { seed=$((seed * 16807 % 2147483647)); }

customers=("Acme Ltd" '"Bolt, Nut & Co"' '"The ""Blue"" Shop"' "Delta" "Eastside Tools")
states=(paid paid shipped cancelled)
notes=("" '"was cancelled, then renewed"' "rush")
{
    echo "id,customer,note,quantity,price,status"
    for ((i = 1; i <= 120; i++)); do
        next
        printf '%d,%s,%s,%d,%d.%02d,%s\n' "$i" "${customers[seed % 5]}" "${notes[seed / 7 % 3]}" \
            $((seed / 11 % 9 + 1)) $((seed / 101 % 90)) $((seed / 13 % 100)) "${states[seed / 1009 % 4]}"
    done
} >orders.csv
