find /srv/shared -type f -perm /6002 -o -type d -perm -2 ! -perm -1000 | LC_ALL=C sort >/app/risks.txt
