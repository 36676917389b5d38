(
    cd /app/repo
    git merge faster
    printf '%s\n' "workers = 8" "timeout = 120" "retries = 3" "cache = on" >settings.ini
    git commit -qam "Merge faster"
)
