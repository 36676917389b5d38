cat >/app/backup.sh <<'SCRIPT'
#!/bin/bash
source=$1
dest=$2

if [[ ! -d $source ]]; then
    echo "$source is not a folder" >&2
    exit 2
fi

mkdir -p -- "$dest"
count=0
while IFS= read -r path; do
    target=$dest/$path
    mkdir -p -- "${target%/*}"
    cp -- "$source/$path" "$target"
    count=$((count + 1))
done < <(cd -- "$source" && find . -type f -name '*.conf')
echo "copied $count"
SCRIPT
