"""CRI-O profiling on OpenShift."""
