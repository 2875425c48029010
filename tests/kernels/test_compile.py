import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED_MEMORY_BYTES = {90: 227 * 1024, 100: 227 * 1024, 103: 227 * 1024, 120: 99 * 1024}


@pytest.mark.parametrize("capability", SHARED_MEMORY_BYTES)
def test_every_kernel_compiles_within_shared_memory(capability):
    limit = SHARED_MEMORY_BYTES[capability]
    result = subprocess.run(
        [sys.executable, "-m", "tests.support.compile_kernels", str(capability), str(limit)],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    compiled = json.loads(result.stdout)
    source = "".join(path.read_text() for path in (ROOT / "kernels").glob("*.py"))
    assert {name for name, _ in compiled} == set(re.findall(r"^\s+(_\w+)\[\(", source, re.MULTILINE))
    assert [kernel for kernel in compiled if kernel[1] > limit] == []
