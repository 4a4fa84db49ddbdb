"""Lists of tensors to gather, filled so that any rank can tell what the right answer is."""

from collections.abc import Sequence

import torch

# Elements per rank of one sharded transformer layer
LAYER_SHARDS = [2457600, 960, 819200, 320, 320, 320, 3276800, 1280, 3276800, 320, 320, 320]
