"""The logger for lines that an operator should see. It needs no Ray."""

import logging

logger = logging.getLogger("ray.serve")  # its lines reach the terminal of `serve run`
