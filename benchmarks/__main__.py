"""Times every kernel and every model on one GPU: python -m benchmarks [options of benchmarks.engine]"""

import subprocess
import sys

from benchmarks.slices import SLICES

for module, *arguments in [["kernels"], ["attention"], *(["engine", model, *sys.argv[1:]] for model in SLICES)]:
    print("\n#", module, *arguments[:1], flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *arguments], check=True)
