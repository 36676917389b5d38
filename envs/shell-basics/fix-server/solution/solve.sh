sed -i \
    -e 's/^import sys$/&\nfrom urllib.parse import parse_qsl, unquote/' \
    -e 's/name = \(path.removeprefix.*\)/name = unquote(\1)/' \
    -e 's/^\( *\)parameters = .*/\1below = dict(parse_qsl(query)).get("below", "")\n\1if not below.isdecimal():\n\1    return 400, "below must be a whole number\\n"/' \
    -e 's/count < parameters\["below"\]/int(count) < int(below)/' \
    -e 's/len(body)/len(body.encode())/' \
    /app/server.py
bash /app/restart.sh
