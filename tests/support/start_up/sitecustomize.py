"""Python runs this in every process that a test starts. Most of a server's start is imports, in twenty processes."""

import gc
import sys

gc.set_threshold(200_000)  # importing makes many objects and little garbage
# Only lm_eval brings these, and Ray imports them wherever it finds them.
if "lm_eval" not in sys.orig_argv:
    sys.modules.update(dict.fromkeys(["chardet", "pandas", "pyarrow"]))
