#!/bin/bash
IFS= read -r -d '' -n 100 text </app/read.txt
[[ $text == $'letter 1\nletter 2\nletter 3\n' ]]
echo $((!$?)) >/logs/verifier/reward.txt
