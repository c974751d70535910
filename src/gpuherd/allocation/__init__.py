"""Whether kube-scheduler would place a pod, reached by its rules and with the reasons kept."""
