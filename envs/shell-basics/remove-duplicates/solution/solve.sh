(
    declare -A seen
    find /app/archive -type f -printf '%T@ %p\n' | sort -n | while read -r _ path; do
        digest=$(sha256sum <"$path")
        [[ ${seen[$digest]-} ]] && rm "$path"
        seen[$digest]=1
    done
)
find /app/archive -type d -empty -delete
