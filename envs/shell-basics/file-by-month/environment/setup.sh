#!/bin/bash
set -euo pipefail

mkdir inbox
for name in sales-2023-11-30.txt "audit 05.01.2024.txt" 2024-01-09-notes.txt 12.11.2023.txt \
    v1.2.3.txt readme.txt "q2 2024-06-30 final.txt"; do
    echo "report ${#name}" >"inbox/$name"
done
