#!/bin/bash
set -euo pipefail

time=1709283600

# Usage: commit BRANCH SUBJECT PATH LINE [PARENT]. Prints a commit for git fast-import.
commit() {
    time=$((time + 5400))
    echo "commit refs/heads/$1"
    echo "committer Reports <reports@example.com> $time +0000"
    printf 'data <<END\n%s\nEND\n' "$2"
    if (($# == 5)); then
        echo "from refs/heads/$5"
    fi
    printf 'M 644 inline %s\ndata <<END\n%s\nEND\n' "$3" "$4"
}

git init -q -b main repo
cd repo
{
    commit main "Add the report" report.sh 'cat data.txt'
    commit main "Add sample data" data.txt 'widgets 12'
    commit csv-export "Start the CSV export" export.sh 'tr " " , <data.txt' main
    commit json-export "Start the JSON export" export.sh 'echo "{}"' main
    commit csv-export "Add a header row" header.txt 'item,count'
    commit main "Explain the report" README 'Run: sh report.sh'
    commit csv-export "Print the header" export.sh 'cat header.txt; tr " " , <data.txt'
    commit json-export "Finish the export" export.sh 'echo "{\"widgets\": 12}"'
    commit csv-import "Try reading CSV" import.sh 'tr , " " >data.txt' main
    commit main "Sort the report" report.sh 'sort data.txt'
    commit csv-import "Skip the CSV header" import.sh 'tail -n +2 | tr , " " >data.txt'
} | git fast-import --quiet
git reset -q --hard
git branch -q -D csv-export csv-import json-export
git reflog expire --expire=now --all
