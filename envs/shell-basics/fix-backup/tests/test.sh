#!/bin/bash
export LC_ALL=C
reward=/logs/verifier/reward.txt
echo 0 >"$reward"

pass() { echo 1 >"$reward"; echo "pass: $1"; exit 0; }
fail() { echo "fail: $1"; exit 0; }

# Usage: as_nobody SECONDS COMMAND... No file that the command writes can pass 4 MiB.
as_nobody() (
    ulimit -f 4096
    exec timeout -k 2 "$1" setpriv --reuid=65534 --regid=65534 --clear-groups --no-new-privs \
        env -i PATH=/usr/bin:/bin LC_ALL=C "${@:2}"
)

[[ -f /app/backup.sh ]] || fail "/app/backup.sh is missing"
chmod 644 /app/backup.sh
umask 022
output=$(mktemp)
work=$(mktemp -d)
chmod 755 "$work"
cd "$work" || fail "cannot make a folder to test in"

source="etc [v2]"
wanted=(top.conf .hidden.conf " two  spaces.conf" 'back\slash.conf' "*.conf" "it's here/a/top.conf"
    folder.conf/inner.conf)
mkdir -p "$source"/{"it's here/a",folder.conf} empty "out/old copy"
for path in "${wanted[@]}" top.conf.bak noconf folder.conf/readme; do
    echo "contents of $path" >"$source/$path"
done
ln -s top.conf "$source/link.conf"
ln -s folder.conf "$source/linked"
# An unquoted *.conf would expand to this name.
: >decoy.conf
echo "stale" >"out/old copy/top.conf"
echo "contents of other.conf" >"out/old copy/other.conf"
chown -R 65534 out

# Usage: check DESCRIPTION STATUS OUTPUT SOURCE DEST
check() {
    as_nobody 20 bash /app/backup.sh "$4" "$5" </dev/null >"$output" 2>/dev/null
    (($? == $2)) || fail "wrong exit status for $1"
    [[ $(head -c 4096 "$output") == "$3" ]] || fail "wrong output for $1"
}

# Usage: check_files FOLDER PATH... Reads as nobody, since the script may have left links.
check_files() {
    local folder=$1 listing contents
    shift
    [[ -d $folder ]] || fail "$folder was not created"
    listing=$(as_nobody 10 find "$folder" ! -type d -printf '%y %P\n' | head -c 4096 | sort)
    [[ $listing == "$(for path; do echo "f $path"; done | sort)" ]] || fail "wrong files in $folder"
    (($# > 0)) || return 0
    contents=$(as_nobody 10 cat "${@/#/$folder/}" | head -c 4096)
    [[ $contents == "$(printf 'contents of %s\n' "$@")" ]] || fail "wrong contents in $folder"
}

check "absolute paths" 0 "copied ${#wanted[@]}" "$work/$source" "$work/out/new/copy"
check_files out/new/copy "${wanted[@]}"
check "relative paths that end in a slash" 0 "copied ${#wanted[@]}" "$source/" "out/old copy/"
check_files "out/old copy" "${wanted[@]}" other.conf
check "an empty source" 0 "copied 0" empty out/none
check_files out/none
check "a missing source" 2 "" missing out/never
check "a source that is a file" 2 "" decoy.conf out/never
[[ ! -e out/never ]] || fail "DEST was created although SOURCE is not a folder"
pass "the script is right in every case"
