#!/bin/bash
set -euo pipefail

mkdir /srv/letters
for n in 1 2 3; do
    echo "letter $n" >"/srv/letters/$n"
    gzip --keep "/srv/letters/$n"
done
