python3 - >/app/totals.txt <<'END'
import collections, csv, decimal

totals = collections.Counter()
for row in csv.DictReader(open("/app/orders.csv")):
    if row["status"] != "cancelled":
        totals[row["customer"]] += int(row["quantity"]) * decimal.Decimal(row["price"])
for customer, total in totals.most_common():
    print(f"{customer}: {total}")
END
