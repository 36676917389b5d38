#!/bin/bash
set -euo pipefail

mkdir photos
names=("Old Harbour 3.JPEG" "-Dawn.jpeg" "my.jpeg notes.TXT" "done.jpg" "Two  Cats.Jpg" ".Hidden One.jpeg")
for i in "${!names[@]}"; do
    echo "photo $i" >"photos/${names[i]}"
done
