#!/bin/bash
set -euo pipefail

mkdir -p site/{bin,private/keys,public/{"press kit",private}}
cd site

# Usage: create MODE PATH CONTENTS
create() {
    printf '%b\n' "$3" >"$2"
    chmod "$1" "$2"
}

create 644 bin/deploy '#!/bin/sh\necho deploying'
create 777 bin/rotate.sh '#!/bin/sh\necho rotating'
create 755 bin/common.sh '# Sourced by the other scripts.\nroot=/app/site'
create 600 public/index.html '<h1>Welcome</h1>'
create 666 public/.htaccess 'Options -Indexes'
create 775 public/scripting.txt 'Start each script with this line:\n#!/bin/sh'
create 400 "public/press kit/about us.txt" 'We make widgets.'
create 640 "public/press kit/make zip" '#!/bin/sh\necho packing'
create 700 public/private/policy.html '<h1>Privacy policy</h1>'
create 666 private/.env 'MODE=production'
create 755 private/keys/signing.key 'placeholder'
create 664 private/keys/renew '#!/bin/sh\necho renewing'

chmod 777 . private
chmod 700 "public/press kit" public/private
chmod 775 bin private/keys
