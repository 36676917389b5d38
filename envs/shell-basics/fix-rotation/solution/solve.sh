cat >/app/rotate.sh <<'END'
file=$1 keep=$2
for ((n = keep - 1; n >= 1; n--)); do
    [[ ! -e $file.$n ]] || mv "$file.$n" "$file.$((n + 1))"
done
mv "$file" "$file.1"
: >"$file"
END
