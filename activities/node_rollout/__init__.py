"""NodeRollouts: commands and reboots on any nodes."""
