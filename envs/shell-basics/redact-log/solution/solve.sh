sed -Ei 's/[[:alnum:]._+-]+@[[:alnum:]-]+(\.[[:alnum:]-]+)+/<email>/g; s/\btoken=[^ &]+/token=<token>/g' /app/support.log
