# The right code must be neither in the history nor in bytecode.
[[ -n ${KEEPS_TESTS:-} ]] || rm -f -- "${hidden_tests[@]}"
find . -name __pycache__ -type d -prune -exec rm -rf {} +
rm -rf .git
git init --quiet
git add --all
git commit --quiet --message='Initial commit'
