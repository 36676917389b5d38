git -C /app/repo log --all -p | sed -n 's/^+DEPLOY_KEY=//p' | grep -vx changeme | sort -u >/app/answer.txt
