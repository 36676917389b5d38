tar -czf /app/release.tar.gz -C /app \
    --exclude=project/build --exclude=.cache --exclude='*.log' \
    --transform "s/^project/widget-$(</app/project/VERSION)/" project
