(
    cd /app/logs
    sed -E 's/^([^ ]+) /@\1|api /' api.log
    sed -E 's/^([^ ]+) /\1|db /' db.log
    sed -E 's/^\[([^]]+)\] /\1|cron /' cron.log
) | while IFS='|' read -r time rest; do
    echo "$(date -ud "$time" +%FT%TZ) $rest"
done | sort >/app/merged.log
