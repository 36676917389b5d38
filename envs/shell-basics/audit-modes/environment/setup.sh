#!/bin/bash
set -euo pipefail

mkdir -p /srv/shared/{bin,drop,tmp,team,.cache}
cd /srv/shared
touch bin/{backup,mailer,report} team/{plan.txt,"to do.txt"} .cache/state
chmod 4755 bin/backup
chmod 2711 bin/mailer
chmod 775 bin/report
chmod 733 drop
chmod 1777 tmp
chmod 2775 team
chmod 662 "team/to do.txt" .cache/state
ln -s team/plan.txt plan
