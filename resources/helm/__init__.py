"""What Helm keeps in a cluster, and how it judges a Kubernetes version."""
