import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from packages.rpc.tests.helper import echo
from torchkeel import rpc
from torchkeel.rpc import testing

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

DTYPES = {v for v in vars(torch).values() if isinstance(v, torch.dtype) and ".q" not in str(v)}


@pytest.fixture(scope="module")
def trip():
    with testing.Cluster(2):
        # Alone a tensor may take the fast serializer; in a list it is pickled.
        yield lambda value: [rpc.rpc_sync(1, echo, (value,)), *rpc.rpc_sync(1, echo, ([value],))]


@pytest.mark.parametrize("size", [0, 48, 1 << 16])
def test_every_dtype_arrives_bit_for_bit(trip, size):
    data = torch.randint(256, (size,), dtype=torch.uint8)
    for dtype in DTYPES:
        for back in trip(data.view(dtype) if size else torch.empty(0, dtype=dtype)):
            assert back.dtype == dtype
            assert torch.equal(back.view(torch.uint8), data) if size else back.shape == (0,)


@given(data=st.data(), shape=st.lists(st.sampled_from([0, 1, 2, 7, 40]), max_size=3))
def test_any_view_arrives_equal_and_as_a_copy(trip, data, shape):
    tensor = torch.randn(shape, dtype=data.draw(st.sampled_from([torch.float64, torch.complex64])))
    tensor = tensor.permute(data.draw(st.permutations(range(len(shape)))))
    tensor = tensor[
        tuple(
            slice(data.draw(st.integers(0, 1)), None, data.draw(st.integers(1, 3))) for _ in shape
        )
    ]
    change = data.draw(
        st.sampled_from([torch.conj, torch._neg_view, lambda t: t.expand(3, *t.shape), echo])
    )
    tensor = change(tensor)
    for back in trip(tensor):
        assert torch.equal(back, tensor)
        assert not back.numel() or back.data_ptr() != tensor.data_ptr()


def test_memory_format_is_kept_and_a_small_view_leaves_its_storage_behind(trip):
    image = torch.rand(2, 3, 64, 64).to(memory_format=torch.channels_last)
    assert [back.stride() for back in trip(image)] == [image.stride()] * 2
    assert [back.untyped_storage().nbytes() for back in trip(torch.rand(999, 999)[:, 3])] == [
        3996
    ] * 2


def storages(*tensors):
    found = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [found.index(each) for each in found], [tensor.tolist() for tensor in tensors]


@pytest.mark.parametrize("size", [8, 40_000])
def test_tensors_that_share_a_storage_arrive_tied(trip, size):
    flat = torch.arange(float(size))
    views = (flat[1:], flat.view(2, -1).T, flat.view(torch.int32), flat.clone(), flat)
    for sent in (views, (*views, torch.nn.Parameter(flat))):
        assert rpc.rpc_sync(1, storages, sent) == storages(*trip(sent)[0]) == storages(*sent)


@pytest.mark.parametrize("count", [1, 120])
def test_small_tensors_beside_a_large_one_have_memory_of_their_own(trip, count):
    sent = [torch.rand(1 << 18), *(torch.rand(2, 300).T for _ in range(count))]
    for back in trip(sent):
        assert all(map(torch.equal, back, sent))
        assert all(small.untyped_storage().resizable() for small in back[1:])
    assert all(all(map(torch.equal, back, sent[1:])) for back in trip(sent[1:]))


def test_sending_leaves_the_tensor_resizable(trip):
    tensor = torch.rand(100_000)
    trip(tensor)
    assert tensor.resize_(200_000).numel() == 200_000


MATRIX = torch.tensor([[0.0, 1, 0, 2], [3, 0, 0, 0]])
LAYOUTS = {
    "coo": MATRIX.to_sparse,
    "uncoalesced": lambda: torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (2,)),
    "hybrid": lambda: MATRIX.to_sparse(1),
    "csr": MATRIX.to_sparse_csr,
    "csc": MATRIX.to_sparse_csc,
    "bsr": lambda: MATRIX.to_sparse_bsr((1, 2)),
    "bsc": lambda: MATRIX.to_sparse_bsc((1, 2)),
    "mkldnn": MATRIX.to_mkldnn,
    "quantized": lambda: torch.quantize_per_tensor(MATRIX, 0.5, 1, torch.qint8),
    "per_channel": lambda: torch.quantize_per_channel(
        MATRIX, torch.ones(2), torch.ones(2), 0, torch.quint8
    ),
    "nested": lambda: torch.nested.nested_tensor([MATRIX, MATRIX[:1]]),
    "jagged": lambda: torch.nested.nested_tensor([MATRIX, MATRIX[:1]], layout=torch.jagged),
}


def dense(tensor):
    if tensor.is_nested:
        return torch.cat(tensor.unbind())
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


@pytest.mark.parametrize("make", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_every_layout_arrives_intact(trip, make, requires_grad):
    tensor = make()
    tensor.requires_grad_(requires_grad and not tensor.is_quantized)
    for back in trip(tensor):
        assert (back.layout, back.dtype) == (tensor.layout, tensor.dtype)
        assert back.requires_grad == tensor.requires_grad
        assert torch.equal(dense(back), dense(tensor))
        assert not tensor.is_sparse or back.is_coalesced() == tensor.is_coalesced()


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("make", [torch.nn.Parameter, lambda t: t.as_subclass(Tagged), echo])
def test_a_tensor_keeps_its_class_and_attributes(trip, make):
    tensor = make(torch.rand(3))
    tensor.tag = {"a": 1}
    for back in trip(tensor):
        assert (type(back), back.tag, back.tolist()) == (type(tensor), {"a": 1}, tensor.tolist())
        assert back.requires_grad == tensor.requires_grad


def test_other_things_arrive_too(trip):
    tensor, array = torch.rand(3), np.arange(100_000).reshape(100, -1).T
    assert rpc.rpc_sync(1, are_one, (tensor, tensor))
    assert all(back.is_meta and back.shape == (5,) for back in trip(torch.empty(5, device="meta")))
    assert all(back.is_leaf and back.requires_grad for back in trip(tensor.requires_grad_() * 2))
    assert all((back == array).all() and back.flags.writeable for back in trip(array))
    assert all(back.has_uninitialized_params() for back in trip(torch.nn.LazyLinear(2)))
    for value in ("\ud800", 1 << 200, -0.0, b"", True, bytearray(b"a"), (1,), [2]):
        assert [repr(back) for back in trip(value)] == [repr(value)] * 2


def are_one(a, b):
    return a is b


def test_a_tensor_whose_storage_was_freed_is_refused(trip):
    tensor = torch.ones(100)[50:]
    tensor.untyped_storage().resize_(0)
    with pytest.raises(rpc.RpcError, match="freed"):
        trip(tensor)
