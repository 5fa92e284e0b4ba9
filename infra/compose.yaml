# Ray, MLflow, PostgreSQL and object storage on one host. It has no default password, and
# publishes its ports on loopback only. docs/deployment.md shows how to generate the secrets
# and start the services.
name: ct2

x-storage: &storage
  AWS_ACCESS_KEY_ID: ${CT2_S3_KEY:?set it in infra/.env}
  AWS_SECRET_ACCESS_KEY: ${CT2_S3_SECRET:?set it in infra/.env}
  AWS_ENDPOINT_URL: http://storage:8333
  AWS_DEFAULT_REGION: us-east-1

x-image: &image
  image: ct2:0.1.0
  pull_policy: never # the `bucket` service builds it; parallel builds of one tag can collide

x-ray: &ray
  <<: *image
  restart: unless-stopped
  shm_size: 11gb # a limit; below 10 GB, Ray can move its object store to disk
  environment:
    <<: *storage
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it in infra/.env}
    MLFLOW_TRACKING_URI: http://mlflow:5000

services:
  storage:
    image: chrislusf/seaweedfs:4.00
    restart: unless-stopped
    command: server -dir=/data -s3 -master.volumeSizeLimitMB=1024 -volume.max=0
    environment: *storage
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["storage:/data"]

  bucket:
    <<: *image
    pull_policy: build
    build: { context: .., dockerfile: infra/Dockerfile, args: [CT2_COMMIT] }
    restart: on-failure
    depends_on: [storage]
    environment: *storage
    command:
      - python
      - -c
      - >-
        import boto3; s3 = boto3.client("s3");
        any(b["Name"] == "ct2" for b in s3.list_buckets()["Buckets"]) or s3.create_bucket(Bucket="ct2")

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env}
    healthcheck: { test: [CMD, pg_isready, -U, mlflow], interval: 5s, retries: 20 }
    volumes: ["postgres:/var/lib/postgresql/data"]

  mlflow:
    <<: *image
    restart: unless-stopped
    depends_on:
      postgres: { condition: service_healthy }
      bucket: { condition: service_completed_successfully }
    environment:
      <<: *storage
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env}
    command: >-
      mlflow server --host 0.0.0.0 --port 5000 --allowed-hosts mlflow:5000,127.0.0.1:5000,localhost:5000
      --backend-store-uri postgresql+psycopg2://mlflow@postgres/mlflow
      --artifacts-destination s3://ct2/mlflow
    ports: ["127.0.0.1:5000:5000"]

  head:
    <<: *ray
    depends_on: [mlflow]
    command: ray start --head --block --num-cpus 0 --port 6379 --dashboard-host 0.0.0.0
    ports: ["127.0.0.1:8265:8265"]

  # For GPUs, add `gpus: all`.
  worker:
    <<: *ray
    depends_on: [head]
    command: ray start --block --address head:6379

volumes: { storage: {}, postgres: {} }
