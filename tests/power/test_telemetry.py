import pynvml
import pytest

from glm_ray.errors import DeploymentError
from glm_ray.power import telemetry
from glm_ray.power.telemetry import Meter, Sample, open_meter


class MeteredGpu:
    """One GPU whose counter moves every 0.1 s, read every 0.05 s."""

    def __init__(self):
        self.now_s, self.joules = 0.0, 5e6
        self.meter = Meter(["a", "a"], lambda _: Sample(self.joules, 50, 700), lambda: self.now_s)

    def draw(self, watts, seconds):
        for read in range(round(seconds * 20)):
            self.now_s, self.joules = self.now_s + 0.05, self.joules + watts / 10 * (read % 2)
            gpus = self.meter.read()
        return gpus


def test_watts_are_a_five_second_mean_and_idle_the_lowest_seen():
    metered = MeteredGpu()
    assert metered.draw(120, 0.9) == []
    [gpu] = metered.draw(120, 0.5)
    assert gpu.idle_watts == pytest.approx(120)
    metered.draw(600, 6)
    [gpu] = metered.draw(100, 2.5)
    assert (gpu.watts, gpu.idle_watts) == pytest.approx((350, 100), rel=0.02)


def test_a_counter_that_stands_still_or_starts_again_gives_no_false_reading():
    metered = MeteredGpu()
    metered.draw(120, 2)
    assert metered.draw(0, 2.5) == []
    assert metered.draw(300, 3)[0].watts == pytest.approx(300)
    metered.joules = 0
    [gpu] = metered.draw(300, 3)
    assert (gpu.watts, gpu.idle_watts) == pytest.approx((300, 120), rel=0.02)


def test_without_nvml_only_a_ceiling_stops_the_start(monkeypatch):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    assert open_meter(["a"], None) is None
    with pytest.raises(DeploymentError, match="power_limit_ceiling_watts can't be checked"):
        open_meter(["a"], 600)


def test_any_gpu_above_the_ceiling_is_named(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(telemetry, "sample_nvml", lambda gpu_id: Sample(0, 50, {"a": 600, "b": 601}[gpu_id]))
    assert open_meter(["a"], 600)
    with pytest.raises(DeploymentError, match="GPU b has a power limit of 601 W"):
        open_meter(["a", "b"], 600)


@pytest.mark.parametrize("only_call", ["nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"])
def test_the_temperature_is_read_from_new_drivers_and_from_old_ones(monkeypatch, only_call):
    def temperature(handle, *arguments):
        result = arguments[-1]._obj
        setattr(result, "temperature" if only_call.endswith("V") else "value", 71)
        return pynvml.NVML_SUCCESS

    def from_the_driver(name):
        if name != only_call:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        return temperature

    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", from_the_driver)
    for name in ("GetHandleByUUID", "GetTotalEnergyConsumption", "GetPowerManagementLimit"):
        monkeypatch.setattr(pynvml, f"nvmlDevice{name}", lambda _: 5000)
    assert telemetry.sample_nvml("a") == Sample(5, 71, 5)
