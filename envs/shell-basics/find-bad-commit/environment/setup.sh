#!/bin/bash
set -euo pipefail

accounts=(cash equipment marketing payroll rent reserve taxes travel)
balances=(125000 125000 125000 125000 125000 125000 125000 125000)
check='#!/bin/bash
total=0
while read -r _ balance; do
    total=$((total + balance))
done <accounts.txt
echo "total: $total, expected: 1000000"
((total == 1000000))
'

# Usage: commit DAY MESSAGE. Prints a commit of the current balances for git fast-import.
commit() {
    echo "commit refs/heads/main"
    echo "committer Ledger <ledger@example.com> $((1704103200 + $1 * 86400)) +0000"
    printf 'data <<END\n%s\nEND\n' "$2"
    printf 'M 755 inline check.sh\ndata <<END\n%sEND\n' "$check"
    printf 'M 644 inline accounts.txt\ndata <<END\n'
    for i in "${!accounts[@]}"; do
        echo "${accounts[i]} ${balances[i]}"
    done
    echo END
}

git init -q -b main ledger
cd ledger
{
    commit 0 "Open the accounts"
    seed=1618
    for ((day = 1; day < 200; day++)); do
        seed=$((seed * 16807 % 2147483647))
        from=$((seed % 8))
        to=$(((from + 1 + seed / 8 % 7) % 8))
        amount=$((100 + seed / 100 % 4000))
        balances[from]=$((balances[from] - amount))
        balances[to]=$((balances[to] + amount + (day == 137 ? 90 : 0)))
        commit "$day" "Move money from ${accounts[from]} to ${accounts[to]}"
    done
} | git fast-import --quiet
git reset -q --hard
