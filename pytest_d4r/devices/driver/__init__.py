"""ZLUDA or NVIDIA's driver, loaded by path in a worker process."""
