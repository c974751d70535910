# Hands CPU 1 of the node `nvidia` over to DRA. Try it in `gpuherd lab up --profiles`.
apiVersion: performance.openshift.io/v2
kind: PerformanceProfile
metadata:
  name: gpu-workers
  annotations:
    performance.openshift.io/dra-resource-management: "true"
spec:
  nodeSelector:
    kubernetes.io/hostname: nvidia
  cpu:
    reserved: "0"
    isolated: "1"
