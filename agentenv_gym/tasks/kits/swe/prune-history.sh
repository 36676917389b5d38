# Replace the repository by one that holds nothing but the history of $base.
git rev-parse --quiet --verify "$base^{commit}" >/dev/null ||
    { echo "the image's repository lacks the commit $base"; exit 1; }
base=$(git rev-parse "$base^{commit}")
# SWE-bench's images have one more commit, with what their installation changed.
if [[ $(git rev-parse HEAD) != "$base" && $(git log -1 --format='%P %s') != "$base SWE-bench" ]]; then
    git reset --quiet --hard "$base"
fi

git init --quiet --bare .git-pruned
git for-each-ref --merged HEAD --format='%(objectname) %(refname)' refs/tags >.git-pruned/packed-refs
{ echo HEAD; cut -d' ' -f1 .git-pruned/packed-refs; } |
    git pack-objects --quiet --revs --window=0 .git-pruned/objects/pack/pack >/dev/null
git rev-parse HEAD >.git-pruned/refs/heads/main
echo 'ref: refs/heads/main' >.git-pruned/HEAD
file_mode=$(git config core.fileMode || echo true)
for name in index shallow modules info/exclude; do
    [[ ! -e .git/$name ]] || cp -a --no-target-directory ".git/$name" ".git-pruned/$name"
done
rm -rf .git
mv .git-pruned .git
git config core.bare false
git config core.fileMode "$file_mode"
