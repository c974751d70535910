# Labels the nodes that have a GPU and a recent kernel. Try it: gpuherd labels --rules THIS_FILE
apiVersion: nfd.k8s-sigs.io/v1alpha1
kind: NodeFeatureRule
metadata:
  name: gpu-ready
spec:
  rules:
    - name: a GPU and a recent kernel
      labels:
        example.com/gpu-ready: "true"
      labelsTemplate: "example.com/gpus={{ len .pci.device }}"
      matchFeatures:
        - feature: pci.device
          matchExpressions:
            class: {op: InRegexp, value: ["^03", "^12"]}
            vendor: {op: In, value: ["8086", "10de", "1002"]}
        - feature: kernel.version
          matchExpressions:
            full: {op: Ge, value: ["5.15"], type: version}
