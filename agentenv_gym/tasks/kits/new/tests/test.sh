#!/bin/bash
# This runs as root, in a fresh VM that has the policy's artifacts. If they are code, run them as
# another user: setpriv --reuid=65534 --regid=65534 --clear-groups COMMAND
if [[ $(head -c 100 /app/answer.txt) == 3 ]]; then
    echo 1 >/logs/verifier/reward.txt
else
    echo 0 >/logs/verifier/reward.txt
fi
