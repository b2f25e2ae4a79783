"""The peers on the same workload. They need the environment that `make peers` builds."""
