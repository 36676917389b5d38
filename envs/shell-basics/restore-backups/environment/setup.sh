#!/bin/bash
set -euo pipefail

mkdir -p /var/backups/site
# Usage: backup NUMBER "DELETED FILES" CHANGED_FILE...
backup() {
    local work file
    work=$(mktemp -d)
    for file in "${@:3}"; do
        mkdir -p "$work/$(dirname "$file")"
        echo "$file, version $1" >"$work/$file"
    done
    [[ -z $2 ]] || tr ' ' '\n' <<<"$2" >"$work/DELETED"
    chmod 755 "$work"
    tar -czf "/var/backups/site/site-$1.tar.gz" -C "$work" .
    rm -r "$work"
}
backup 0 "" index.html about.html css/main.css css/old.css
backup 1 "about.html" index.html news.html
backup 2 "css/old.css" css/main.css
backup 9 "news.html" index.html
backup 10 "" about.html index.html
