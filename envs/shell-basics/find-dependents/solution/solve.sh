python3 - >/app/answer.txt <<'END'
import json

needs, found = json.load(open("/app/packages.json")), ["libtiny"]
for name in found:
    found += [other for other in needs if name in needs[other] and other not in found]
print("\n".join(sorted(found[1:])))
END
