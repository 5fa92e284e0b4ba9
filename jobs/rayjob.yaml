# Runs the whole workflow once, on the Ray cluster that infra/kubernetes defines:
#   kubectl create -f jobs/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  generateName: ct2-run-
  namespace: ct2
spec:
  clusterSelector:
    ray.io/cluster: ct2
  entrypoint: >-
    ct2 run imagenet-fast
    --workdir s3://$CT2_BUCKET/runs/main
    --data.train s3://$CT2_BUCKET/photos
    --train.gpu true --train.workers 4
    --evaluate.metrics lpips,frechet_vgg --evaluate.protocol center
  # KubeRay runs `ray job submit` in this pod's shell, which expands the entrypoint's variables.
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: submit
          image: ct2:0.1.0
          env:
            - name: CT2_BUCKET
              valueFrom: { secretKeyRef: { name: ct2-storage, key: CT2_BUCKET } }
          resources:
            requests: { cpu: 100m, memory: 512Mi }
