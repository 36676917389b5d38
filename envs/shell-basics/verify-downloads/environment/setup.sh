#!/bin/bash
set -euo pipefail

mkdir /srv/downloads
cd /srv/downloads
for name in {alder,birch,cedar,elm,fir,hazel,larch,maple,oak,pine}.iso; do
    echo "image of $name" >"$name"
done
sha256sum ./*.iso | sed 's| \./| |' >SHA256SUMS
echo >>birch.iso
echo "image of oak.isO" >oak.iso
mv hazel.iso hazel.iso.part
rm pine.iso
