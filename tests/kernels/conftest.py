from tests.emulator.fixtures import kernel_device, native_device

__all__ = ["kernel_device", "native_device"]
