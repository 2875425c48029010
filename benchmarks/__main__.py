"""Times kernels, models and first starts on one GPU: python -m benchmarks [options of benchmarks.engine]"""

import subprocess
import sys

from benchmarks.slices import SLICES

ENGINES = [["engine", model, *sys.argv[1:]] for model in SLICES]

for module, *arguments in [["kernels"], ["attention"], *ENGINES, ["cold_start"]]:
    print("\n#", module, *arguments[:1], flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *arguments], check=True)
