cat >/app/wordfreq.sh <<'SCRIPT'
export LC_ALL=C
grep -oE '[A-Za-z]+' | tr A-Z a-z | sort | uniq -c | sort -k1,1nr -k2,2 |
    awk -v limit="$1" 'NR <= limit { print $2, $1 }'
SCRIPT
