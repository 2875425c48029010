"""Python runs this in every process of a test's server. Most of a start is imports, in twenty processes."""

import gc
import sys

gc.set_threshold(200_000)  # importing makes many objects and little garbage
# Only lm_eval brings these, and Ray imports them wherever it finds them.
sys.modules.update(dict.fromkeys(["chardet", "pandas", "pyarrow"]))
