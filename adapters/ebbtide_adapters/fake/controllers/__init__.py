"""The parts of kube-controller-manager and kube-scheduler that the in-memory cluster plays."""
