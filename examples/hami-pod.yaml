# A pod as HAMi's users write it: 3000 MiB and 30% of the cores of one A100.
# It needs a pool with `fractional: true`, and the chart's `scheduler.hami`.
apiVersion: v1
kind: Pod
metadata:
  name: hami
  annotations:
    nvidia.com/use-gputype: A100
spec:
  containers:
    - name: main
      image: lab/busybox:1
      command: [sh, -c, "ls /dev/nvidia*; trap 'exit 0' TERM; sleep 1d & wait"]
      resources:
        limits:
          nvidia.com/gpu: 1
          nvidia.com/gpumem: 3000
          nvidia.com/gpucores: 30
