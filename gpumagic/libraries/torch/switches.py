"""PyTorch's global generators and switches, as plain data."""

import operator
from typing import Any

_FLAGS = (
    *("backends.cudnn.enabled", "backends.cudnn.benchmark", "backends.cudnn.deterministic"),
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction",
    *("backends.cudnn.allow_tf32", "backends.cuda.matmul.allow_tf32"),
)
# Each one's getter and setter.
_CALLED = {
    "get_num_threads": "set_num_threads",
    "is_grad_enabled": "set_grad_enabled",
    "is_anomaly_enabled": "set_anomaly_enabled",
    "get_deterministic_debug_mode": "set_deterministic_debug_mode",
    "get_float32_matmul_precision": "set_float32_matmul_precision",
}


def _switch(torch: Any, name: str) -> Any:
    try:
        value = operator.attrgetter(name)(torch)
        return value() if name in _CALLED else value
    except RuntimeError:  # TF32's older switches cannot be read once its newer ones are in use
        return None


def read(torch: Any, with_cuda: bool) -> dict[str, Any]:
    state = {name: _switch(torch, name) for name in (*_FLAGS, *_CALLED)}
    state["dtype"] = str(torch.get_default_dtype()).removeprefix("torch.")
    default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    state["device"] = str(default.device) if default else ""
    state["next hook"] = torch.utils.hooks.RemovableHandle.next_id  # a key, which must be unique
    state["cpu"] = bytes(torch.get_rng_state().tolist())
    if with_cuda and torch.cuda.is_initialized():
        state["cuda"] = [bytes(each.get_state().tolist()) for each in torch.cuda.default_generators]
    elif with_cuda and any(torch.cuda._lazy_seed_tracker.get_calls()):
        state["cuda seed"] = torch.initial_seed()
    return state


def write(torch: Any, state: dict[str, Any], with_cuda: bool) -> None:
    """Sets the given generators and switches. It starts no CUDA: a GPU's state waits for that."""

    def tensor(data: bytes) -> Any:
        return torch.frombuffer(bytearray(data), dtype=torch.uint8)

    now = read(torch, with_cuda)
    for name, value in state.items():
        if value is None or value == now.get(name):
            continue
        if name in _CALLED:
            getattr(torch, _CALLED[name])(value)
        elif name in _FLAGS:
            owner, _, flag = name.rpartition(".")
            setattr(operator.attrgetter(owner)(torch), flag, value)
        elif name == "dtype":
            torch.set_default_dtype(getattr(torch, value))
        elif name == "device":
            torch.set_default_device(value or None)
        elif name == "next hook":
            torch.utils.hooks.RemovableHandle.next_id = max(value, now[name])
        elif name == "cpu":
            torch.set_rng_state(tensor(value))
        elif with_cuda and name == "cuda":
            torch.cuda._lazy_seed_tracker.call_order = []  # or an older seed would come after it
            torch.cuda.set_rng_state_all(map(tensor, value))
        elif with_cuda:
            torch.cuda.manual_seed_all(value)
