FROM python:3.14-slim

ENV MLFLOW_DISABLE_TELEMETRY=true GIT_PYTHON_REFRESH=quiet
COPY pyproject.toml README.md /app/
COPY hdlflow /app/hdlflow
# Create the cache directory so that the volume mounted on it is owned by the non-root user.
RUN pip install --no-cache-dir /app \
    && useradd --create-home --uid 10001 hdlflow \
    && install --directory --owner hdlflow /home/hdlflow/.cache

USER 10001
WORKDIR /home/hdlflow
ENTRYPOINT ["hdlflow"]
CMD ["--help"]
