"""The process that simulates every machine of a lab. What the machines do is in `lab.simulators`."""
