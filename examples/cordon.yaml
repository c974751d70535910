# What `gpuherd drain` makes. Deleting it puts the GPU back into service.
apiVersion: gpuherd.io/v1alpha1
kind: GpuCordon
metadata:
  name: rma-4711
spec:
  node: nvidia
  gpu: gpu-0000-07-00-0  # leave it out for all of the node's
  drain: true
  reason: to be replaced
