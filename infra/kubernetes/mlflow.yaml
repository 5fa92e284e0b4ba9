# The MLflow server, with PostgreSQL as its backend store and the S3 bucket as its artifact store.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: postgres
  namespace: ct2
spec:
  serviceName: postgres
  selector: { matchLabels: { app: postgres } }
  template:
    metadata: { labels: { app: postgres } }
    spec:
      automountServiceAccountToken: false
      containers:
        - name: postgres
          image: postgres:17
          env:
            - { name: POSTGRES_USER, value: mlflow }
            - { name: PGDATA, value: /data/postgres }
            - name: POSTGRES_PASSWORD
              valueFrom: { secretKeyRef: { name: ct2-postgres, key: password } }
          readinessProbe: { exec: { command: [pg_isready, -U, mlflow] } }
          resources: { requests: { cpu: 250m, memory: 512Mi } }
          volumeMounts: [{ name: data, mountPath: /data }]
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 20Gi } }
---
apiVersion: v1
kind: Service
metadata:
  name: postgres
  namespace: ct2
spec:
  clusterIP: None
  selector: { app: postgres }
  ports: [{ port: 5432 }]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: mlflow
  namespace: ct2
spec:
  selector: { matchLabels: { app: mlflow } }
  template:
    metadata: { labels: { app: mlflow } }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # service links would set MLFLOW_PORT, which the server reads
      containers:
        - name: mlflow
          image: ct2:0.1.0
          command: [mlflow, server]
          args:
            - --host=0.0.0.0
            - --port=5000
            - --allowed-hosts=mlflow:5000,127.0.0.1:5000,localhost:5000
            - --backend-store-uri=postgresql+psycopg2://mlflow@postgres/mlflow
            - --artifacts-destination=s3://$(CT2_BUCKET)/mlflow
          envFrom: [{ secretRef: { name: ct2-storage } }]
          env:
            - name: PGPASSWORD
              valueFrom: { secretKeyRef: { name: ct2-postgres, key: password } }
          readinessProbe: { httpGet: { path: /health, port: 5000 } }
          resources: { requests: { cpu: 500m, memory: 3Gi } }
---
apiVersion: v1
kind: Service
metadata:
  name: mlflow
  namespace: ct2
spec:
  selector: { app: mlflow }
  ports: [{ port: 5000 }]
