(
    inode=$(awk '$2 ~ /:2390$/ && $4 == "0A" { print $10 }' /proc/net/tcp)
    socket=$(find /proc/[0-9]*/fd -lname "socket:\[$inode\]" 2>/dev/null)
    tr '\0' '\n' <"${socket%/fd/*}/environ" | sed -n 's/^WORKER_ID=//p' >/app/answer.txt
)
