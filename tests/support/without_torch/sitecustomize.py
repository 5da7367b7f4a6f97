"""On PYTHONPATH, this hides PyTorch, which only the tests and the baseline may need."""

import sys

sys.modules["torch"] = None
