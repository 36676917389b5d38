(
    cd /app/photos && shopt -s dotglob
    for old in *; do
        new=${old,,}
        new=${new// /-}
        [[ $new == *.jpeg ]] && new=${new%.jpeg}.jpg
        [[ $old == "$new" ]] || mv -- "$old" "$new"
    done
)
