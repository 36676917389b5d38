#!/bin/bash
set -euo pipefail

mkdir -p sample/{db,"web server"}
echo "workers = 4" >sample/main.conf
echo "port = 5432" >sample/db/db.conf
echo "not a configuration file" >sample/db/notes.txt
echo "root = /srv" >"sample/web server/default site.conf"
ln -s main.conf sample/current.conf
