#!/bin/bash
# Usage: backup.sh SOURCE DEST
# Copies the .conf files below SOURCE to the same relative paths below DEST.

source=$1
dest=$2

mkdir -p $dest
if [ ! -d $source ]; then
    echo "$source is not a folder"
    exit 2
fi

count=0
find $source -name *.conf | while read path; do
    target=$dest/${path#$source/}
    mkdir -p $(dirname $target)
    cp -n $path $target
    count=$((count + 1))
done
echo "copied $count"
