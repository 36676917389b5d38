find /app/keys -type d -exec chmod 700 {} +
find /app/keys -type f | while IFS= read -r file; do
    if head -1 "$file" | grep -q 'PRIVATE KEY'; then chmod 600 "$file"; else chmod 644 "$file"; fi
done
