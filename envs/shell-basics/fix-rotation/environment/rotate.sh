#!/bin/bash
# Usage: rotate.sh FILE KEEP
file=$1 keep=$2
for ((n = 1; n <= keep; n++)); do
    [[ ! -e $file.$n ]] || mv $file.$n $file.$((n + 1))
done
mv $file $file.1
: >"$file"
