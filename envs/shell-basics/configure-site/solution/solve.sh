printf '%s\n' '[server]' 'port = 8200' '[routes]' '/ = /srv/site/public' '/docs/ = /srv/site/manual' >/app/site.ini
