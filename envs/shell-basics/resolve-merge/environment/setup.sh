#!/bin/bash
set -euo pipefail

export GIT_{AUTHOR,COMMITTER}_DATE="2024-03-01 12:00 +0000"
git init -q -b main repo
cd repo
git config user.name dev
git config user.email dev@example.com
commit() { printf '%s\n' "${@:2}" >settings.ini && git add -A && git commit -qm "$1"; }
commit "Add settings" "workers = 2" "timeout = 30" "retries = 1" "cache = off"
git switch -qc faster
echo "Tuned for speed." >NOTES
commit "Go faster" "workers = 8" "timeout = 45" "retries = 1" "cache = on"
git switch -q main
commit "Be patient" "workers = 4" "timeout = 120" "retries = 3" "cache = off"
