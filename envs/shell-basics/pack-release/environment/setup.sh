#!/bin/bash
set -euo pipefail

umask 022
mkdir -p project/{.cache,bin,build/objects,docs/build,src/.cache}
cd project

echo "2.7.1" >VERSION
echo "Widget draws widgets. Run bin/widget." >README
echo "root = true" >.editorconfig
printf '#!/bin/sh\n. "$(dirname "$0")/../src/draw.sh"\ndraw\n' >bin/widget
chmod 755 bin/widget
echo 'draw() { echo "[widget]"; }' >src/draw.sh
echo "size = small" >src/defaults.log.conf
echo "2.7.1: draw both brackets" >docs/changelog
echo "Unpack the archive anywhere." >"docs/getting started.txt"
echo "There is nothing to compile." >docs/build/howto.txt

for path in .cache/index src/.cache/draw build/widget build/objects/draw.o debug.log docs/spell.log; do
    echo "generated" >"$path"
done
