find /app/site -type d -exec chmod 755 {} +
find /app/site -type f | while read -r path; do
    if [[ $(head -c 2 "$path") == '#!' ]]; then chmod 755 "$path"; else chmod 644 "$path"; fi
done
chmod -R go= /app/site/private
