"""FleetRollouts: one change, promoted through many clusters."""
