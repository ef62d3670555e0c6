"""Aliases for the array types that the model and training share."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]
CompactIndices = NDArray[np.int32]  # for an array with an entry for every item
Mask = NDArray[np.bool_]
Bitmap = NDArray[np.uint8]  # `np.packbits(mask, bitorder="little")`
