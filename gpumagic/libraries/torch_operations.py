"""PyTorch's operations that assert on their data, and the dispatcher's seam above them.

A Python kernel at the `BackendSelect` key sees that one operation, just above its CUDA kernel. No
other operation pays for it, and compiled code is traced without it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..session import session
from .imports import when_imported
from .seams import Operands, Seam, Target, Watch


class Operation(NamedTuple):
    """An operation, by the name that users know. `bounds` gets its arguments."""

    name: str
    bounds: Callable[..., str]
    cause: str
    asserts: tuple[str, ...] = ()  # words in the text of its failed assert


def _table(weight: Any, *_: Any) -> str:
    return f"on a table of {weight.shape[0]:,} rows"


def _classes(scores: Any, *_: Any) -> str:
    return f"with {scores.shape[min(scores.dim() - 1, 1)] if scores.dim() else 1:,} classes"


def _along(tensor: Any, dim: int, *_: Any) -> str:
    return f"along dimension {dim}, of size {tensor.shape[dim] if tensor.dim() else 1:,}"


def _shape(tensor: Any, *_: Any) -> str:
    return f"on a tensor of shape {tuple(tensor.shape)}"


_ROW = "an index was outside the table"
_LABEL = "a label was negative, or not below the number of classes"
_INDEX = "an index was outside the tensor"
_PROBABILITY = "a probability was outside 0 to 1, or NaN"
_INDEX_ASSERTS = ("index out of bounds", "srcIndex < srcSelectDimSize", "dstIndex < dst")

_ALONG_A_DIMENSION = (
    *("index_select", "gather", "index_fill_", "index_add", "index_add_"),
    *("index_copy", "index_copy_", "index_reduce", "index_reduce_"),
    *("scatter", "scatter_", "scatter_add", "scatter_add_", "scatter_reduce", "scatter_reduce_"),
)

# By their names in the dispatcher.
OPERATIONS = {
    **dict.fromkeys(("embedding", "embedding_renorm_"), Operation("embedding", _table, _ROW)),
    **dict.fromkeys(
        ("_embedding_bag", "_embedding_bag_forward_only"),
        Operation("embedding_bag", _table, f"{_ROW}, or an offset was wrong", ("EmbeddingBag",)),
    ),
    **dict.fromkeys(
        ("nll_loss_forward", "nll_loss2d_forward"),
        Operation("nll_loss", _classes, _LABEL, ("< n_classes",)),
    ),
    "multi_margin_loss": Operation("multi_margin_loss", _classes, _LABEL),
    "multilabel_margin_loss_forward": Operation("multilabel_margin_loss", _classes, _LABEL),
    **{
        name: Operation(name.rstrip("_"), _along, _INDEX, _INDEX_ASSERTS)
        for name in _ALONG_A_DIMENSION
    },
    "index": Operation("indexing", _shape, _INDEX),
    "_index_put_impl_": Operation("index_put", _shape, _INDEX),
    "take": Operation("take", _shape, _INDEX),
    "put_": Operation("put", _shape, _INDEX),
    "max_unpool2d": Operation("max_unpool2d", _shape, "an index was outside the output"),
    "max_unpool3d": Operation("max_unpool3d", _shape, "an index was outside the output"),
    "binary_cross_entropy": Operation(
        "binary_cross_entropy",
        _shape,
        "an input or a target was outside 0 to 1, or NaN. Give logits to BCEWithLogitsLoss",
        ("input_val >= zero", "target_val >= zero"),
    ),
    "multinomial": Operation(
        "multinomial",
        _shape,
        "a probability was negative, infinite or NaN, or all of a row's were zero",
        ("probability tensor contains", "invalid multinomial distribution", "cumdist"),
    ),
    **dict.fromkeys(
        ("bernoulli", "bernoulli_"), Operation("bernoulli", _shape, _PROBABILITY, ("0 <= p",))
    ),
    "poisson": Operation("poisson", _shape, "a rate was negative or NaN", ("Poisson rate",)),
    "repeat_interleave": Operation(
        "repeat_interleave",
        _shape,
        "a count was negative, or the counts did not add up to output_size",
        ("repeat >= 0", "cumsum_ptr"),
    ),
    "masked_scatter_": Operation(
        "masked_scatter",
        _shape,
        "the mask had more True elements than the source has values",
        ("totalElements <= srcSize",),
    ),
}


def assert_cause(name: str | None, text: str) -> str | None:
    known = OPERATIONS.values()
    by_text = (each for each in known if any(words in text for words in each.asserts))
    found = next((each for each in known if each.name == name), None) or next(by_text, None)
    return found and found.cause


def intercept(torch: Any, watch: Watch) -> None:
    """Call it once CUDA has started, since CPU tensors pass the seam too."""
    native, key = torch._C, torch._C.DispatchKey.BackendSelect
    registered = torch.library.Library("aten", "IMPL")
    session.undo.callback(registered._destroy)
    for name, operation in OPERATIONS.items():
        packet = getattr(torch.ops.aten, name, None)
        for overload in packet.overloads() if packet else ():
            function = getattr(packet, overload)
            # An embedding has no kernel of its own, but the table's size is known only there.
            if function.name() == "aten::embedding" or _has_cuda_kernel(native, function):
                below = _redispatch(function, native._dispatch_keyset_full_after(key))
                kernel = watch(below, _seam(native, function, operation))
                registered.impl(function, kernel, key.name, with_keyset=True)


def hide_from_compiler() -> None:
    """Or Dynamo would compile the watcher itself, where a function falls back to eager code."""
    when_imported("torch._dynamo.trace_rules", lambda rules: rules.add("gpumagic"))


def _has_cuda_kernel(native: Any, function: Any) -> bool:
    name = function.name()
    if name.endswith(".float") or not native._dispatch_has_kernel(name):  # .float takes no data
        return False
    return bool(native._dispatch_has_kernel_for_dispatch_key(name, "CUDA"))


def _redispatch(function: Any, below: Any) -> Callable[..., Any]:
    redispatch = getattr(function._handle, "redispatch_boxed", function.redispatch)
    return lambda keys, *args, **kwargs: redispatch(keys & below, *args, **kwargs)


def _seam(native: Any, function: Any, operation: Operation) -> Seam:
    cuda, stream_of = native.DispatchKey.CUDA, native._cuda_getCurrentRawStream
    plainly = native.DisableTorchFunction  # no subclass or mode must see these questions

    def locate(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Target | None:
        if not args[0].has(cuda):
            return None
        with plainly():
            index = args[1].get_device()
        return None if index < 0 else (operation.name, index, stream_of(index), None)

    def bounds(args: tuple[Any, ...]) -> str:
        with plainly():
            return operation.bounds(*args[1:])

    schema = function._schema
    name, names = schema.name.removeprefix("aten::"), [each.name for each in schema.arguments]

    def describe(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Operands:
        return Operands(name, operation.name, dict(zip(names, args[1:], strict=False), **kwargs))

    return Seam(locate, ("torch",), bounds, describe)
