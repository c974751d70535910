apiVersion: v2
name: gpuherd
description: Runs the Intel, NVIDIA and AMD GPUs of a Kubernetes cluster
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.31.0-0"
