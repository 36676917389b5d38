cd /app/repo
for tip in $(git fsck | awk '$1 == "dangling" && $2 == "commit" { print $3 }'); do
    if git log --format=%s "$tip" | grep -x 'Start the CSV export'; then
        git branch csv-export "$tip"
    fi
done
