# Up to four claims may share each GPU on the nodes that are labelled for inference.
apiVersion: gpuherd.io/v1alpha1
kind: GpuPool
metadata:
  name: inference
spec:
  nodeSelector:
    example.com/role: inference
  mode: DRA
  maxShares: 4
