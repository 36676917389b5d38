#!/bin/bash
# Starts the stock service, after stopping the instance that this script last started.

pid_file=/run/stock.pid
log=/var/log/stock.log

listening() { (: <>/dev/tcp/127.0.0.1/8080) 2>/dev/null; }
give_up() { echo "$1" >&2; exit 1; }

if [[ -f $pid_file ]]; then
    kill "$(<"$pid_file")" 2>/dev/null
fi
while listening; do
    ((SECONDS < 10)) || give_up "another process is using port 8080"
    sleep 0.2
done

setsid python3 /app/server.py 8080 /app/stock.txt </dev/null &>"$log" &
echo $! >"$pid_file"
until listening; do
    kill -0 $! 2>/dev/null && ((SECONDS < 90)) || give_up "the service did not start: see $log"
    sleep 0.2
done
echo "listening on 127.0.0.1:8080"
