# Build this in a directory that holds the poolscope executable.
FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends redis-server && install -d -o redis /traces
COPY poolscope /usr/local/bin/poolscope
USER redis
VOLUME /traces
ENTRYPOINT ["/usr/local/bin/poolscope", "record", "--heap", "light", "-o", "/traces", "--max-dir-size", "2GiB", "--"]
CMD ["redis-server", "--save", ""]
