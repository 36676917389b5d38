cd /app/ledger
git bisect start main "$(git rev-list --max-parents=0 main)"
git bisect run bash check.sh
git rev-parse refs/bisect/bad >/app/answer.txt
git bisect reset
