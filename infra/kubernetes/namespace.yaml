apiVersion: v1
kind: Namespace
metadata:
  name: ct2
---
# MLflow has no authentication, so ingress is limited to this namespace and the KubeRay operator.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: namespace-only
  namespace: ct2
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
    - from:
        - namespaceSelector: {}
          podSelector:
            matchExpressions: # the operator's name with Helm, and with Kustomize
              - { key: app.kubernetes.io/name, operator: In, values: [kuberay-operator, kuberay] }
      ports: [{ port: 8265 }]
