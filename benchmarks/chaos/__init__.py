"""The chaos run: Slipway at work under seeded faults, judged by the safety rules from the lab's own records."""
