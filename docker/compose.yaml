# A shared MLflow server, with its database, object store and model server.
name: hdlflow

x-s3-credentials: &s3-credentials
  AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?Set it in docker/.env}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?Set it in docker/.env}

x-s3-client: &s3-client
  <<: *s3-credentials
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

services:
  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set it in docker/.env}
    volumes: [database:/var/lib/postgresql]
    networks: [storage]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, mlflow]
      interval: 5s
      retries: 24

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only the S3 port authenticates, so the master, volume server and filer bind to loopback.
    command:
      - server
      - -s3
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
    environment: *s3-credentials
    volumes: [objects:/data]
    networks: [storage]
    ports: ["127.0.0.1:8333:8333"]

  mlflow:
    build: {context: .., dockerfile: docker/mlflow.Dockerfile}
    restart: unless-stopped
    depends_on:
      postgres: {condition: service_healthy}
      s3: {condition: service_started}
    environment:
      <<: *s3-client
      PGHOST: postgres
      PGPASSWORD: ${POSTGRES_PASSWORD:?Set it in docker/.env}
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_ADMIN_PASSWORD:?Set it in docker/.env}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SECRET_KEY:?Set it in docker/.env}
      MLFLOW_SERVER_ALLOWED_HOSTS: ${MLFLOW_ALLOWED_HOSTS:-mlflow:5000,localhost:*,127.0.0.1:*}
      SERVING_PASSWORD: ${SERVING_PASSWORD:?Set it in docker/.env}
    networks: [storage, clients]
    ports: ["127.0.0.1:5000:5000"]

  train:
    profiles: [train]
    build: {context: .., dockerfile: docker/train.Dockerfile}
    depends_on:
      mlflow: {condition: service_healthy}
    environment:
      <<: *s3-client
      MLFLOW_TRACKING_URI: http://mlflow:5000
      MLFLOW_TRACKING_USERNAME: admin
      MLFLOW_TRACKING_PASSWORD: ${MLFLOW_ADMIN_PASSWORD:?Set it in docker/.env}
    volumes: [cache:/home/hdlflow/.cache]
    networks: [storage, clients]

  model:
    profiles: [model]
    build: {context: .., dockerfile: docker/serve.Dockerfile}
    restart: unless-stopped
    depends_on:
      mlflow: {condition: service_healthy}
    environment:
      MLFLOW_TRACKING_URI: http://mlflow:5000
      MLFLOW_TRACKING_USERNAME: serving
      MLFLOW_TRACKING_PASSWORD: ${SERVING_PASSWORD:?Set it in docker/.env}
      MODEL_URI: ${MODEL_URI:-models:/jel-sample@champion}
    networks: [clients]
    ports: ["127.0.0.1:5001:5001"]

networks:
  storage:
  clients:

volumes:
  database:
  objects:
  cache:
