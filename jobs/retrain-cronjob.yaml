# Re-trains every Sunday, if there are enough new photos:
#   kubectl apply -f jobs/retrain-cronjob.yaml
# It is a Kubernetes CronJob, because KubeRay's RayCronJob has no concurrency policy, and starts
# the scheduled runs that it missed.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: ct2-retrain
  namespace: ct2
spec:
  schedule: "0 2 * * 0"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600
  jobTemplate:
    spec:
      backoffLimit: 3 # a retry reattaches to the Ray job if it is still running
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          containers:
            - name: submit
              image: ct2:0.1.0
              command: [ct2, retrain, imagenet-fast]
              args:
                - --workdir=s3://$(CT2_BUCKET)/runs/main
                - --data.train=s3://$(CT2_BUCKET)/photos
                - --train.gpu=true
                - --train.workers=4
                - --evaluate.metrics=lpips,frechet_vgg
                - --evaluate.protocol=center
              env:
                - { name: RAY_ADDRESS, value: "http://ct2-head-svc:8265" }
                - { name: RAY_AUTH_MODE, value: token }
                - name: RAY_AUTH_TOKEN # KubeRay creates this secret, named after the cluster
                  valueFrom: { secretKeyRef: { name: ct2, key: auth_token } }
                - name: CT2_BUCKET
                  valueFrom: { secretKeyRef: { name: ct2-storage, key: CT2_BUCKET } }
              resources:
                requests: { cpu: 100m, memory: 512Mi }
