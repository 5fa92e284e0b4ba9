# A Ray cluster for KubeRay 1.7. Each worker group autoscales from zero to maxReplicas.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: ct2
  namespace: ct2
spec:
  rayVersion: 2.61.0 # RAY_VERSION in the Dockerfile
  authOptions: { mode: token }
  enableInTreeAutoscaling: true
  autoscalerOptions: { version: v2, idleTimeoutSeconds: 300 }
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: { num-cpus: "0" } # the head node runs only the job drivers
    template:
      spec:
        restartPolicy: Never
        containers:
          - name: ray
            image: ct2:0.1.0
            envFrom: [{ secretRef: { name: ct2-storage } }]
            env: [{ name: MLFLOW_TRACKING_URI, value: "http://mlflow:5000" }]
            resources:
              requests: { cpu: "2", memory: 16Gi }
              limits: { cpu: "4", memory: 16Gi }
  workerGroupSpecs:
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: ray
              image: ct2:0.1.0
              envFrom: [{ secretRef: { name: ct2-storage } }]
              resources:
                limits: { cpu: "16", memory: 48Gi }
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          tolerations: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
          containers:
            - name: ray
              image: ct2:0.1.0
              envFrom: [{ secretRef: { name: ct2-storage } }]
              resources:
                limits: { cpu: "12", memory: 48Gi, nvidia.com/gpu: "1" }
