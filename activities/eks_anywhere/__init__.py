"""EKS Anywhere's in-place upgrades."""
