"""Letters carried by Flower: a SuperLink in the coordinator, and a SuperNode at each site.

Flower's own programs are not used, since they run whatever app a run brings, and serve whoever
reaches their port. Here only the Fleet API is served, and a message holds nothing but bytes.
"""

import logging
import os

from unalike.core.errors import require

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
os.environ.pop("FLWR_DATABASE", None)
require("flwr", extra="flower")
logging.getLogger("flwr").setLevel(logging.CRITICAL)
