"""Changes that would get a pod placed. None is offered until the pod has been solved again with it."""
