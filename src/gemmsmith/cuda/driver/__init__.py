"""Real GPUs, through the CUDA driver and cuda-bindings."""

from gemmsmith.cuda.driver.calls import CudaError
from gemmsmith.cuda.driver.device import Device, device_count, open_device
from gemmsmith.cuda.driver.device_arrays import DeviceArray
from gemmsmith.cuda.driver.memory import Buffer
from gemmsmith.cuda.driver.timing import time_launches

__all__ = [
    "Buffer", "CudaError", "Device", "DeviceArray", "device_count", "open_device",
    "time_launches",
]  # fmt: skip
