#!/bin/bash
set -euo pipefail

for name in public manual private; do
    mkdir -p "/srv/site/$name"
    echo "the $name page" >"/srv/site/$name/page.txt"
done
