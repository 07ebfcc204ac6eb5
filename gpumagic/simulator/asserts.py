"""What a kernel prints when it dies of a failed assert.

PyTorch's files, lines, functions and conditions are those in the sm_90 code of its version 2.14.1.
"""

from .timeline import Timeline

_THREADS = 64
_TORCH_FOLDER = "/__w/pytorch/pytorch/aten/src/ATen/native/cuda"
_LAMBDA = "operator()"
_CLASS = "t >= 0 && t < n_classes"
_TARGET = "cur_target >= 0 && cur_target < n_classes"
_BAG = (
    '!has_invalid_index && "Invalid input index in EmbeddingBag: index out of range [0, numRows)"'
)

# Its second argument is the text that takes the place of the condition.
TAKES_MESSAGE = "_assert_async_cuda_kernel"

UNKNOWN = "a_kernel_of_pytorch"  # for an assert whose kernel is not listed here
# A kernel with this in its name asserts as PyTorch's CUDA_KERNEL_ASSERT_PRINTF does.
VERBOSE = "verbose"

# By a word in the kernel's name: the place, the function unless it is that word, and the condition.
_TORCH = {
    "vectorized_gather_kernel": (
        "IndexKernelUtils.cu:19",
        "",
        'ind >=0 && ind < ind_dim_size && "vectorized gather kernel index out of bounds"',
    ),
    "indexSelectSmallIndex": ("Indexing.cu:1558", "", "srcIndex < srcSelectDimSize"),
    "gpu_index_kernel": (
        "IndexKernel.cu:111",
        _LAMBDA,
        '-sizes[i] <= index && index < sizes[i] && "index out of bounds"',
    ),
    "scatter_gather_internal_kernel": (
        "ScatterGatherKernel.cu:203",
        _LAMBDA,
        'idx_dim >= 0 && idx_dim < index_size && "scatter gather kernel index out of bounds"',
    ),
    "scatter_fill_internal_kernel": (
        "ScatterGatherKernel.cu:450",
        _LAMBDA,
        'idx_dim >= 0 && idx_dim < index_size && "index out of bounds"',
    ),
    "binary_cross_entropy_out": ("Loss.cu:89", _LAMBDA, "input_val >= zero && input_val <= one"),
    "nll_loss_forward_no_reduce_cuda_kernel": ("Loss.cu:179", "", _TARGET),
    "nll_loss_forward_reduce_cuda_kernel_1d": ("Loss.cu:200", "", _CLASS),
    "nll_loss_forward_reduce_cuda_kernel_2d": ("Loss.cu:244", "", _CLASS),
    "nll_loss2d_forward_no_reduce_kernel": ("NLLLoss2d.cu:75", "", _TARGET),
    "nll_loss2d_forward_kernel": ("NLLLoss2d.cu:108", "", _CLASS),
    "EmbeddingBag_updateOutputKernel_max": ("EmbeddingBag.cu:88", "", _BAG),
    "EmbeddingBag_updateOutputKernel_sum_mean": ("EmbeddingBag.cu:148", "", _BAG),
    "renormRowsL1": ("MultinomialKernel.cu:60", "", "!(val < zero)"),
    "sampleMultinomialWithReplacement": (
        "MultinomialKernel.cu:112",
        "binarySearchForMultinomial",
        "cumdist[size - 1] > static_cast<scalar_t>(0)",
    ),
    TAKES_MESSAGE: ("TensorCompare.cu:121", "", ""),
}


def has_an_assert(kernel: str) -> bool:
    return kernel == UNKNOWN or any(word in kernel for word in _TORCH)


def report(timeline: Timeline, kernel: str, threads: int, message: str = "") -> None:
    """Prints a line for each thread of a planted assert. `threads` is the width of its blocks."""
    if kernel == UNKNOWN:
        return
    origin, condition, failing = f"/tmp/x.cubin.cu:3: {kernel}", "i < 0", _THREADS
    if word := next((word for word in _TORCH if word in kernel), None):
        place, function, condition = _TORCH[word]
        origin, failing = f"{_TORCH_FOLDER}/{place}: {function or word}", min(threads, _THREADS)
    timeline.asserts = "".join(
        f"{origin}: block: [0,0,0], thread: [{thread},0,0] "
        f"Assertion `{condition or message}` failed.\n"
        for thread in range(failing)
    )
    if VERBOSE in kernel:
        timeline.printed += (
            f"[CUDA_KERNEL_ASSERT] {origin}: block: [0,0,0], thread: [{thread},0,0]: "
            f"Assertion failed: `{condition or message}`: but i is {thread}\n"
            for thread in range(failing)
        )
