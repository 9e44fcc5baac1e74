"""MaintenancePolicies, which keep nodes up to date."""
