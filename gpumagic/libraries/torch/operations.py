"""PyTorch's operations that assert on their data, and why each one's assert fails."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

WAITS_FOR_BACKWARD = "_engine_run_backward"  # the function in which a caller waits for autograd


class Operation(NamedTuple):
    """An operation, by the name that users know. `bounds` gets its arguments."""

    name: str
    bounds: Callable[..., str]
    cause: str  # of its failed assert; empty if its kernel has none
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
    **dict.fromkeys(
        ("embedding", "embedding_renorm_"), Operation("embedding", _table, _ROW, _INDEX_ASSERTS)
    ),
    **dict.fromkeys(
        ("_embedding_bag", "_embedding_bag_forward_only"),
        Operation("embedding_bag", _table, f"{_ROW}, or an offset was wrong", ("EmbeddingBag",)),
    ),
    **dict.fromkeys(
        ("nll_loss_forward", "nll_loss2d_forward"),
        Operation("nll_loss", _classes, _LABEL, ("< n_classes",)),
    ),
    "multi_margin_loss": Operation("multi_margin_loss", _classes, _LABEL),
    "multilabel_margin_loss_forward": Operation("multilabel_margin_loss", _classes, cause=""),
    **{
        name: Operation(name.rstrip("_"), _along, _INDEX, _INDEX_ASSERTS)
        for name in _ALONG_A_DIMENSION
    },
    "index": Operation("indexing", _shape, _INDEX, _INDEX_ASSERTS),
    "_index_put_impl_": Operation("index_put", _shape, _INDEX, _INDEX_ASSERTS),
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


def assert_cause(names: Sequence[str], text: str) -> str | None:
    """Returns why an assert fails in one of the named operations, or else one with that text."""
    known = OPERATIONS.values()
    named = [each for each in known if each.name in names and each.cause]
    by_text = [each for each in named or known if any(words in text for words in each.asserts)]
    # The text of an index's assert fits many operations, of which the last is the most general.
    found = (by_text or named) if named else by_text[-1:]
    return ", or ".join(dict.fromkeys(each.cause for each in found)) or None
