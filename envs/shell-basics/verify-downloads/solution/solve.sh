(
    cd /srv/downloads
    sha256sum --quiet -c SHA256SUMS 2>/dev/null | sed 's/: FAILED open.*/ missing/; s/: FAILED/ corrupt/'
    ls | grep -vxF -e SHA256SUMS -f <(cut -c67- SHA256SUMS) | sed 's/$/ unlisted/'
) | LC_ALL=C sort >/app/report.txt
