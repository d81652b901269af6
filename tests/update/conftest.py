from tests.emulator.fixtures import kernel_device

__all__ = ["kernel_device"]
