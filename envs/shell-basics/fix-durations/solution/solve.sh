sed -i 's/(\\d)(/(\\d+)(/; s/"d": 3600 \* 12/"d": 3600 * 24/; s/if not parts:/if not re.fullmatch(r"(\\d+[dhms])+", text):/' /app/durations.py
