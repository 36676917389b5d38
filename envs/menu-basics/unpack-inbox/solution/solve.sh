. /app/inbox.sh
deliver
for n in 1 2 3; do
    if [[ $(peek) == plain ]]; then take cat; else take gunzip; fi
done
