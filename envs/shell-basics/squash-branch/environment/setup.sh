#!/bin/bash
set -euo pipefail

export GIT_{AUTHOR,COMMITTER}_DATE="2024-03-01 12:00 +0000"
git init -q -b main repo
cd repo
git config user.name dev
git config user.email dev@example.com
commit() { echo "$3" >>"$2" && git add -A && git commit -qm "$1"; }
commit "Start" app.txt "app"
git switch -qc search
commit "wip" search.txt "index"
commit "more" search.txt "query"
commit "oops" app.txt "use search"
git switch -q main
commit "Add a licence" LICENCE "terms"
