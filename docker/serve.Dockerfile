FROM python:3.14-slim

ENV MLFLOW_DISABLE_TELEMETRY=true MLFLOW_HOST=0.0.0.0 MLFLOW_PORT=5001
# By default, each of glibc's per-thread arenas keeps the memory of the largest request that it
# has served. Use one arena, and mmap allocations of 1 MiB or more so that they are released.
ENV MALLOC_ARENA_MAX=1 MALLOC_MMAP_THRESHOLD_=1048576
COPY docker/serve-requirements.txt /app/
RUN pip install --no-cache-dir --requirement /app/serve-requirements.txt \
    && useradd --create-home --uid 10001 serving

USER 10001
WORKDIR /home/serving
EXPOSE 5001
HEALTHCHECK --interval=10s --start-period=60s \
    CMD ["python", "-c", "import urllib.request as u; u.urlopen('http://127.0.0.1:5001/ping', timeout=5)"]
# hdlflow is not installed: each model bundles its code.
CMD ["sh", "-c", "exec mlflow models serve --model-uri \"$MODEL_URI\" --env-manager local"]
