awk '$2 == "ERROR"' /app/service.log | wc -l >/app/answer.txt
