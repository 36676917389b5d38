#!/bin/bash
set -euo pipefail

bash /app/restart.sh
