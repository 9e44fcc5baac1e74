"""NodeHooks: the commands that an administrator has every rollout run."""
