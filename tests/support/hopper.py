"""Makes the launchers take another architecture's branches."""

from glm_ray.kernels.runtime import devices
from glm_ray.kernels.runtime.architectures import ARCHITECTURES


def pretend_architecture(monkeypatch, architecture):
    monkeypatch.setattr(devices, "architecture", lambda _: architecture)


def pretend_hopper(monkeypatch):
    """An H200, for tensors without memory."""
    pretend_architecture(monkeypatch, ARCHITECTURES[90])
    monkeypatch.setattr(devices, "multiprocessors", lambda _: 132)
