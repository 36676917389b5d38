(
    cd /app/repo
    git rebase -q main search && git reset -q --soft main && git commit -qm "Add search"
)
