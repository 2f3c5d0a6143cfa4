"""Views of a tensor's bytes."""

import numpy as np
import pytest

from ingest.ir import DType, MemoryData


@pytest.mark.parametrize("count", [6, 3000])
def test_a_view_in_another_dtype_has_the_same_bytes(count):
    packed = np.arange(count).astype(np.uint8)
    data = MemoryData.of(packed)
    view = data.viewed(DType.UINT4, (2 * count,)).reshaped((count, 2))
    expected = MemoryData.of(np.stack([packed % 16, packed // 16], axis=1), DType.UINT4)
    assert (view.dtype, view.digest, view.nbytes) == (DType.UINT4, expected.digest, count)
    np.testing.assert_array_equal(view.numpy(), expected.numpy(), strict=True)
    assert view.viewed(DType.UINT8, (count,)).digest == data.digest
    assert (view.base is data) == (count == 3000)
