#!/bin/bash
set -euo pipefail

seed=77
next() { seed=$((seed * 16807 % 2147483647)); }

mkdir -p /srv/data/{cache/.old,"user uploads",db}
cd /srv/data
for folder in cache cache/.old "user uploads" db; do
    for i in 1 2 3 4; do
        next
        head -c $((seed % 90000)) /dev/zero >"$folder/part-$i.bin"
    done
done
truncate -s 700000 cache/.old/.index
head -c 95000 /dev/zero >"user uploads/scan 2.pdf"
ln -s /usr/bin/bash db/tool
