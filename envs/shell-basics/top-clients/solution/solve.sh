zcat -f /app/logs/access.log* |
    awk '$(NF - 1) ~ /^2/ { total[$1] += $NF } END { for (client in total) print client, total[client] }' |
    sort -k2,2nr | head -n 5 >/app/top.txt
