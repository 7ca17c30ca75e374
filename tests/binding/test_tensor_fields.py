"""A tensor of a kind that has been seen before is read from its fields, and as torch reads it."""

import pytest
import torch

from pgutils._native import core

VIEWS = [
    lambda x: x,
    lambda x: x[1:, ::2],
    lambda x: x.permute(2, 0, 1),
    lambda x: x[1, 2, 3],
    lambda x: x[:, :1].expand(2, 7, 4),
    lambda x: x.view(2, 1, 3, 2, 2),
    lambda x: x.view(2, 1, 3, 2, 1, 2),  # its shape is not in the TensorImpl
    lambda x: x[2:],
]


def described(x):
    return core.inspect(x)[:4]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("inference", [False, True])
def test_every_dtype_and_layout_reads_as_its_attributes(inference):
    with torch.inference_mode(inference):
        wholes = [torch.empty(2, 3, 4, dtype=getattr(torch, name)) for name in core.ALL_DTYPES]
        tensors = [view(x) for x in wholes for view in VIEWS]
    core.load_torch(False, False)
    expected = [described(x) for x in tensors]
    assert core.load_torch() and core.reads_tensor_fields()
    for _ in range(2):
        assert [described(x) for x in tensors] == expected


def test_a_lookalike_of_a_known_tensor_is_not_taken_for_it():
    assert core.load_torch() and core.reads_tensor_fields()
    x, z = torch.ones(4), torch.ones(4, dtype=torch.complex64)
    freed, shared = torch.ones(4), x._lazy_clone()
    for known in (torch.ones(4), z, z.imag, freed, torch.ones(4, dtype=torch.uint8)):
        described(known)
    freed.untyped_storage().resize_(0)
    for bad in (z.conj(), z.conj().imag, freed, torch.ones(4, device="meta")):
        with pytest.raises((TypeError, ValueError)):
            described(bad)
    assert described(torch.empty(4, dtype=torch.uint4))[0] == "uint4"
    assert described(shared)[3] != described(x)[3]  # a call may write it, so it is copied first
