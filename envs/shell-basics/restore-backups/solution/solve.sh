(
    mkdir /app/restored && cd /app/restored
    for backup in $(ls -v /var/backups/site/*); do
        tar -xzf "$backup"
        [[ ! -f DELETED ]] || xargs rm DELETED <DELETED
    done
)
