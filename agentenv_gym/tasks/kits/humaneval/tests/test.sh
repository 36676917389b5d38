#!/bin/bash
echo 0 >/logs/verifier/reward.txt
if python3 -IS /tests/judge.py "$ENTRY_POINT"; then
    echo 1 >/logs/verifier/reward.txt
fi
