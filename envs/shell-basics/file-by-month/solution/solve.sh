(
    cd /app/inbox
    for name in *; do
        if [[ $name =~ ([0-9]{4})-([0-9]{2})-[0-9]{2} ]]; then
            folder=${BASH_REMATCH[1]}/${BASH_REMATCH[2]}
        elif [[ $name =~ [0-9]{2}\.([0-9]{2})\.([0-9]{4}) ]]; then
            folder=${BASH_REMATCH[2]}/${BASH_REMATCH[1]}
        else
            continue
        fi
        mkdir -p "$folder" && mv "$name" "$folder"
    done
)
