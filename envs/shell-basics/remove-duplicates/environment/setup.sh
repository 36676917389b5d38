#!/bin/bash
set -euo pipefail

mkdir -p archive/{inbox,"old laptop/desktop",projects/{2023,2024},backup/weekly/mail}
cd archive

# Usage: create DATE PATH CONTENTS
create() {
    echo "$3" >"$2"
    touch -d "$1" "$2"
}

create 2023-02-11 "projects/2023/budget.csv" "rent,1200"
create 2023-06-30 "backup/weekly/budget.csv" "rent,1200"
create 2024-01-05 "inbox/budget (1).csv" "rent,1200"
create 2024-02-09 "projects/2024/budget.csv" "rent,1250"
create 2022-08-19 "old laptop/to do.txt" "renew the domain"
create 2023-09-02 "inbox/todo.txt" "renew the domain"
create 2024-03-14 "old laptop/desktop/notes.txt" "renew the domain"
create 2023-04-21 "inbox/notes copy.txt" "release on the first Monday"
create 2023-11-08 "projects/2023/notes.txt" "release on the first Monday"
create 2024-05-17 "projects/2024/notes.txt" "release on the first monday"
create 2024-04-01 "projects/2024/plan [draft].md" "# Plan"
create 2024-04-02 "inbox/.plan.md" "# Plan"
create 2024-06-12 "backup/weekly/mail/-attachment.md" "# Plan"
create 2021-12-24 "inbox/scan_0042.txt" "invoice 0042: paid"
create 2022-01-03 "old laptop/desktop/last year's invoice.txt" "invoice 0042: paid"
create 2022-01-04 "inbox/scan_0043.txt" "invoice 0043: paid"
