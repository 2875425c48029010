import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, which comes with Prometheus")
def test_alerts_fire_and_vllms_series_are_recorded():
    command = ["promtool", "test", "rules", Path(__file__).with_name("prometheus_rules.yml")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
