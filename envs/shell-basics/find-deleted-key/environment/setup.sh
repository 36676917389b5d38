#!/bin/bash
set -euo pipefail

export GIT_{AUTHOR,COMMITTER}_DATE="2024-03-01 12:00 +0000"
git init -q -b main repo
cd repo
git config user.name dev
git config user.email dev@example.com
commit() { echo "$3" >"$2" && git add -A && git commit -qm "$1"; }
commit "Add an example" env.example "DEPLOY_KEY=changeme"
commit "Add settings" .env "DEPLOY_KEY=k-5e1d07"
git switch -qc staging
commit "Try staging" ci.conf "DEPLOY_KEY=k-c2a9f4"
commit "Tidy" ci.conf "OLD=1"
git switch -q main
commit "Update" .env "DEPLOY_KEY=k-18b6e3"
commit "Update again" .env "DEBUG=0"
