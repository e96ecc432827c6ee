# From the repository's root:
#
#     docker build -f examples/Dockerfile -t sseproxy .
#     docker run --rm -v sseproxy:/data -v "$PWD/sseproxy.toml:/data/sseproxy.toml:ro" sseproxy keys add me
#     docker run -v sseproxy:/data -v "$PWD/sseproxy.toml:/data/sseproxy.toml:ro" \
#         --env-file .env -p 8787:8787 --stop-timeout 35 sseproxy
#
# The ledger and the keys are kept in /data. Docker's own 10 seconds to stop would cut the drain short.

FROM python:3.13-slim

# Such as "redis,aws,vertex,azure,otel".
ARG EXTRAS=redis

COPY pyproject.toml README.md LICENSE /src/
COPY sseproxy /src/sseproxy
RUN pip install --no-cache-dir "/src[$EXTRAS]" \
    && rm -r /src \
    && useradd --uid 10001 --create-home sseproxy \
    && install -d -o sseproxy /data

USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8787

HEALTHCHECK CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8787, timeout=5); c.request('GET', '/healthz'); assert c.getresponse().status == 200"]

# With no shell in between, SIGTERM and SIGHUP reach the gateway.
ENTRYPOINT ["sseproxy"]
CMD ["serve", "--host", "0.0.0.0", "--port", "8787"]
