#!/bin/bash
set -euo pipefail

mkdir logs
cd logs
awk '
function random(limit) {
    seed = seed * 16807 % 2147483647
    return seed % limit
}
BEGIN {
    seed = 31415
    split("access.log.3 access.log.2 access.log.1 access.log", parts)
    split("200 200 200 200 201 206 304 404 500", statuses)
    split("/,/api/items,/img/logo.png,/files/annual report.pdf,/search?q=200", paths, ",")
    for (part = 1; part <= 4; part++) {
        for (i = 0; i < 480; i++) {
            client = "198.51.100." (1 + random(40))
            time = sprintf("%02d/Mar/2025:%02d:%02d:00 +0000", 9 + part, i / 20, i % 20 * 3)
            path = paths[1 + random(5)]
            status = statuses[1 + random(9)]
            size = status == 304 || random(25) == 0 ? "-" : 200 + random(90000)
            printf "%s - - [%s] \"GET %s HTTP/1.1\" %s %s\n",
                client, time, path, status, size >parts[part]
        }
    }
}'
gzip -n access.log.2 access.log.3
