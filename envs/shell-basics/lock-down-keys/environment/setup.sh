#!/bin/bash
set -euo pipefail

mkdir -p keys/{"old hosts",.agent}
cd keys
for name in deploy "old hosts/web 1.pub" .agent/cache; do
    printf '%s\n' "EXAMPLE PRIVATE KEY" "not a real one" >"$name"
done
for name in deploy.pub id_backup "old hosts/README"; do
    printf '%s\n' "EXAMPLE PUBLIC KEY" "keep its PRIVATE KEY safe" >"$name"
done
chmod -R 777 .
