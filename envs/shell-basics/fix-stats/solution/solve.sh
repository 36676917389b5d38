sed -i 's/(len(values) + 1)/len(values)/' /app/stats.py
sed -i 's/list(values)/sorted(values)/' /app/stats.py
