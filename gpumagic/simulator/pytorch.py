"""Makes PyTorch compute. Its CUDA kernels have no PTX, so its CPU kernels run in their place.

A simulated GPU's memory is this process's own. Each operation waits for its stream, and then runs
on CPU tensors that alias that memory. Its CUDA kernel is called only for its errors, in a dry run
whose launches compute nothing.
"""

import contextlib
import functools
import itertools
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from . import status
from .importing import after_import
from .model import Machine
from .native import keep_forever
from .status import Refusal

# These only allocate, describe or copy memory, which the simulated runtime does itself.
_NOT_COMPUTING = re.compile(
    r"empty|resize_$|set_$|is_set_to|record_stream|is_pinned|_local_scalar_dense|_efficientzero"
    r"|_resize_output_|_use_(cudnn|miopen)|_fused_sdp_choice"
)
# Their own code would choose among CUDA's kernels, some of which the CPU lacks.
_ALSO_COMPUTING = ("aten::convolution", "aten::convolution_backward", "aten::copy_")
_RECURRENT = ("lstm.input", "lstm.data", "gru.input", "gru.data", "lstm_cell", "gru_cell")
_PRODUCTS = re.compile(r"(add|badd)?b?m[mv]_?$|v?dot$")
# What a CPU kernel says of a value that makes the CUDA kernel fail an assert.
_BAD_VALUE = re.compile(
    r"out of (range|bounds)|between 0 and 1|probability tensor contains|invalid multinomial"
    r"|Expected idx >= 0|must be in \[0, 1\]|p_in >= 0|invalid max index"
    r"|not in the valid range|can not be greater than input"
)


def install(torch: Any, machine: Machine) -> None:
    """Registers a kernel for each of PyTorch's CUDA operations."""
    if torch.version.cuda is None or not hasattr(torch.library, "get_kernel"):
        return  # before version 2.9, each kernel is refused as it is launched
    torch.backends.cudnn.enabled = False
    for backend in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{backend}_sdp")(False)
    torch.backends.mha.set_fastpath_enabled(False)  # which would make nested tensors
    # DataParallel would call the real NCCL, which PyTorch has a copy of.
    torch.cuda.nccl.is_available = lambda tensors: False
    torch._C._broadcast = _broadcast
    torch._C._broadcast_coalesced = _broadcast_each
    # Or Dynamo would compile these kernels, wherever compiled code falls back to eager code.
    after_import("torch._dynamo.trace_rules", lambda rules: rules.add(__package__))
    library = torch.library.Library("aten", "IMPL")
    keep_forever(library)
    names = {*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *_ALSO_COMPUTING}
    with warnings.catch_warnings(action="ignore"):  # of kernels that are overridden
        for name in names:
            namespace, _, short = name.partition("::")
            if namespace == "aten" and not _NOT_COMPUTING.match(short.partition(".")[0]):
                operation = _Operation(torch, machine, short)
                if not operation.is_view:
                    library.impl(short, operation, "CUDA", with_keyset=True, allow_override=True)
        for short in _RECURRENT:
            on_cpu = functools.partial(_through_the_cpu, torch, _overload(torch, short))
            library.impl(short, on_cpu, "AutogradCUDA")
            library.impl(short, on_cpu, "CUDA")
        if fused := getattr(torch.ops.aten, "_fused_rms_norm", None):  # its backward is CUDA's only
            library.impl(
                fused.default, fused.default.decompose, "AutogradCUDA", allow_override=True
            )


def _overload(torch: Any, short: str) -> Any:
    packet, _, overload = short.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_mapped(function, each) for each in value)
    return function(value)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for each in value:
            yield from _leaves(each)
    else:
        yield value


def _broadcast(tensor: Any, gpus: list[int]) -> list[Any]:
    return [tensor.to(f"cuda:{gpu}") for gpu in gpus]


def _broadcast_each(tensors: list[Any], gpus: list[int], buffer_size: int) -> list[list[Any]]:
    return [[tensor.to(f"cuda:{gpu}") for tensor in tensors] for gpu in gpus]


def _through_the_cpu(torch: Any, operation: Any, *args: Any) -> Any:
    """Runs a recurrent layer, whose CUDA form is fused, on copies that autograd follows."""
    floats = [each for each in _leaves(args) if torch.is_tensor(each) and each.is_floating_point()]
    device = floats[0].device
    if other := next((each.device for each in floats if each.device != device), None):
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{device} and {other}!"
        )
    with _Call(torch, {}, {"input": floats[0]}).seeded({}):  # for its dropout
        results = operation(*_mapped(lambda v: v.cpu() if torch.is_tensor(v) else v, args))
    return _mapped(lambda result: result.to(device), results)


class _Operation:
    """The CUDA kernel of one of PyTorch's operations."""

    def __init__(self, torch: Any, machine: Machine, short: str) -> None:
        self._torch, self._machine, self._short = torch, machine, short
        self._name, _, overload = short.partition(".")
        self._schema = torch._C._get_schema(f"aten::{self._name}", overload)
        self._original = torch.library.get_kernel(f"aten::{short}", "CUDA")
        aliases = [each.alias_info for each in self._schema.arguments if each.alias_info]
        self.is_view = any(not each.is_write for each in aliases)

    @functools.cached_property
    def _overload(self) -> Any:
        return _overload(self._torch, self._short)

    @functools.cached_property
    def _parameters(self) -> dict[str, Any]:
        return {each.name: each for each in self._schema.arguments}

    def __call__(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        torch = self._torch
        with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
            named = dict(zip(self._parameters, args, strict=False)) | kwargs
            if self._name == "copy_" and self._is_plain_copy(named["self"], named["src"]):
                return self._original.call_boxed(keys, *args, **kwargs)
            call = _Call(torch, self._parameters, named)
            if self._machine.is_failing:  # this is a part of another operation's CUDA kernel
                named = call.with_numbers_wrapped()
                return self._original.call_boxed(keys, *self._take_positional(named), **named)
            for gpu in call.gpus:
                self._wait(gpu)
            if not all(map(self._is_in_memory, call.tensors)):  # the CPU's kernel would crash
                return self._dry_run(keys, call, status.ILLEGAL_ADDRESS)
            if self._name != "copy_" and (call.mixes_devices() or self._is_integer_product(call)):
                self._dry_run(keys, call)
            try:
                return self._compute(call)
            except NotImplementedError as error:
                if "backend" not in str(error):
                    raise
                raise self._refusal("PyTorch has no CPU kernel for it") from None
            except (RuntimeError, IndexError) as error:
                is_bad_value = bool(_BAD_VALUE.search(str(error))) or self._name == "_assert_async"
                if not is_bad_value:
                    raise
                if self._may_take_bad_values():
                    raise self._refusal(f"its CPU kernel is the stricter one: {error}") from None
            # The CUDA kernel raises at once for a bad size, and asserts later for a bad value.
            return self._dry_run(keys, call, status.ASSERT)

    def _is_in_memory(self, tensor: Any) -> bool:
        """Whether all of a GPU tensor's elements lie in one allocation."""
        if not (tensor.is_cuda and tensor.numel()):
            return True
        start = tensor.untyped_storage().data_ptr()
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        end = start + (tensor.storage_offset() + last + 1) * tensor.element_size()
        region = self._machine.memory.find(start)
        return region is not None and end <= region.start + region.size

    def _take_positional(self, named: dict[str, Any]) -> list[Any]:
        """Moves the arguments that are not keyword-only out of `named`, up to the first gap."""
        names = (name for name, each in self._parameters.items() if not each.kwarg_only)
        return [named.pop(name) for name in itertools.takewhile(named.__contains__, names)]

    def _refusal(self, reason: str) -> NotImplementedError:
        return NotImplementedError(f"the GPU simulator cannot run aten::{self._short}: {reason}")

    def _is_plain_copy(self, target: Any, source: Any) -> bool:
        """Whether the copy only moves bytes, so that it needs no kernel and no wait."""
        if not self._torch.is_tensor(source):
            return False
        looks = [(t.dtype, t.shape, t.is_conj(), t.is_neg()) for t in (target, source)]
        return bool(looks[0] == looks[1] and target.is_contiguous() and source.is_contiguous())

    def _may_take_bad_values(self) -> bool:
        """Whether the CUDA kernel may accept an index that the CPU's refuses."""
        if self._torch.are_deterministic_algorithms_enabled():  # which allows negative ones
            return self._name.startswith(("index_add", "index_copy", "scatter"))
        return self._name.startswith("multilabel_margin_loss")

    def _is_integer_product(self, call: "_Call") -> bool:
        """Whether it is a matrix product that the CPU has, and CUDA refuses."""
        is_real = all(each.is_floating_point() or each.is_complex() for each in call.tensors)
        return not is_real and bool(_PRODUCTS.match(self._name))

    def _wait(self, gpu: int) -> None:
        torch, machine = self._torch, self._machine
        stream = torch._C._cuda_getCurrentRawStream(gpu)

        def wait() -> None:
            machine.start_runtime()
            if machine.scheduler.capture_of(stream):
                raise self._refusal("PyTorch's operations cannot go into a CUDA graph")
            machine.timeline.wait(machine.scheduler.work_ahead(stream), gpu)

        with torch.cuda.device(gpu):
            try:
                machine.call("a PyTorch operation", wait)
                return
            except Refusal:
                pass
            torch._C._cuda_synchronize()  # raises that error as PyTorch does

    def _dry_run(self, keys: Any, call: "_Call", fault: int = 0) -> Any:
        """Calls the CUDA kernel for its checks and its outputs' shapes. `fault` is to follow."""
        torch, named = self._torch, call.with_numbers_wrapped()
        positional = self._take_positional(named)
        outputs = [] if fault else call.written()
        written = [(call.alias(each), call.alias(each).clone()) for each in outputs]
        with torch.cuda.device(call.gpus[0]):
            stream = torch._C._cuda_getCurrentRawStream(call.gpus[0])
            with self._machine.dry_run(fault, stream):
                results = self._original.call_boxed(keys, *positional, **named)
        if not fault:  # it may have cleared an output
            self._wait(call.gpus[0])
            for alias, before in written:
                alias.copy_(before)
        return results

    def _compute(self, call: "_Call") -> Any:
        torch = self._torch
        takes_numbers = torch._C._should_allow_numbers_as_tensors(self._name)
        named = call.on_the_cpu(call.named if takes_numbers else call.with_numbers_wrapped())
        if named.get("half_to_float"):  # which only CUDA's softmax has
            named |= {"self": named["self"].float(), "half_to_float": False}
        wanted_dtype = named.get("input_dtype")
        if wanted_dtype is not None:  # and only its backward pass
            named["input_dtype"] = named["grad_output"].dtype
        is_random = torch.Tag.nondeterministic_seeded in self._overload.tags
        with call.seeded(named) if is_random else contextlib.nullcontext():
            positional = self._take_positional(named)
            results = self._overload(*positional, **named)
        if wanted_dtype is not None and "grad_input" not in named:
            results = results.to(wanted_dtype)
        tensors = [each for each in _leaves(results) if torch.is_tensor(each)]
        if any(each.is_nested or each.layout != torch.strided for each in tensors):
            raise self._refusal("it has no sparse or nested tensors")
        call.write_back()
        return _mapped(call.on_the_gpu, results)


class _Call:
    """The arguments of one call, and their counterparts on the CPU."""

    def __init__(self, torch: Any, parameters: dict[str, Any], named: dict[str, Any]) -> None:
        self._torch, self._parameters, self.named = torch, parameters, named
        self.tensors = [each for each in _leaves([*named.values()]) if torch.is_tensor(each)]
        self.gpus = list(dict.fromkeys(each.get_device() for each in self.tensors if each.is_cuda))
        if not self.gpus:  # a factory, such as tril_indices
            index = getattr(named.get("device"), "index", None)
            self.gpus = [torch.cuda.current_device() if index is None else index]
        self._storages: dict[int, Any] = {}
        self._counterparts: dict[int, tuple[Any, Any]] = {}  # by the argument's id
        self._outputs: list[tuple[Any, Any]] = []

    def mixes_devices(self) -> bool:
        return len(self.gpus) > 1 or any(each.is_cpu and each.dim() for each in self.tensors)

    def written(self) -> list[Any]:
        """Returns the tensors on a GPU that the call may write to."""
        values = [v for n, v in self.named.items() if self._parameters[n].is_write]
        return [each for each in _leaves(values) if self._torch.is_tensor(each) and each.is_cuda]

    def with_numbers_wrapped(self) -> dict[str, Any]:
        """Returns the arguments, with a tensor for each one that has arrived as a Python number."""
        torch, named = self._torch, dict(self.named)
        for name, value in self.named.items():
            is_tensor = str(self._parameters[name].type) in ("Tensor", "Optional[Tensor]")
            if is_tensor and isinstance(value, int | float | complex):
                dtype = torch.result_type(self.tensors[-1], value)
                named[name] = torch.scalar_tensor(value, dtype=dtype, device="cpu")
        return named

    def alias(self, tensor: Any) -> Any:
        """Returns a CPU tensor that has a GPU tensor's memory."""
        torch, storage = self._torch, tensor.untyped_storage()
        address, size = storage.data_ptr(), storage.nbytes()
        if not tensor.numel():
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        # One storage for all its views, so that PyTorch still sees them overlap.
        memory = self._storages.get(address)
        if memory is None or memory.nbytes() != size:
            memory = torch._C._construct_storage_from_data_pointer(
                address, torch.device("cpu"), size
            )
            self._storages[address] = memory
        alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
        alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
        torch._C._set_conj(alias, tensor.is_conj())
        torch._C._set_neg(alias, tensor.is_neg())
        return alias

    def on_the_cpu(self, named: dict[str, Any]) -> dict[str, Any]:
        """Returns the arguments for the CPU's kernel."""
        return {
            name: _mapped(
                functools.partial(self._counterpart, self._parameters[name].is_out), value
            )
            for name, value in named.items()
        }

    def _counterpart(self, is_out: bool, value: Any) -> Any:
        torch = self._torch
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not (torch.is_tensor(value) and value.is_cuda):
            return value
        if is_out:  # a copy, which the kernel may resize
            self._outputs.append((value, self.alias(value).clone()))
            return self._outputs[-1][1]
        if id(value) not in self._counterparts:
            self._counterparts[id(value)] = value, self.alias(value)
        return self._counterparts[id(value)][1]

    @contextlib.contextmanager
    def seeded(self, named: dict[str, Any]) -> Iterator[None]:
        """A block whose random numbers follow from the GPU's generator, which moves on."""
        torch = self._torch
        source = named.get("generator") or torch.cuda.default_generators[self.gpus[0]]
        if source.device.type != "cuda":
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        seed = hash((source.initial_seed(), source.get_offset())) % 2**63
        source.set_offset(source.get_offset() + 4)
        if "generator" in self._parameters:
            named["generator"] = torch.Generator("cpu").manual_seed(seed)
            yield
            return
        state = torch.default_generator.get_state()
        try:
            torch.default_generator.manual_seed(seed)
            yield
        finally:
            torch.default_generator.set_state(state)

    def write_back(self) -> None:
        """Copies the `out` arguments to the GPU, and any empty one that the kernel has grown."""
        grown = [(t, cpu) for t, cpu in self._counterparts.values() if t.shape != cpu.shape]
        for tensor, computed in self._outputs + grown:
            if tensor.shape != computed.shape:
                tensor.resize_(computed.shape)
            self.alias(tensor).copy_(computed)

    def on_the_gpu(self, result: Any) -> Any:
        """Returns the argument that a result is, or else a new tensor on the GPU."""
        torch = self._torch
        if not torch.is_tensor(result) or any(result is each for each in self.tensors):
            return result
        for tensor, computed in (*self._counterparts.values(), *self._outputs):
            if result is computed:
                return tensor
        tensor = torch.empty_like(result, device=torch.device("cuda", self.gpus[0]))
        self.alias(tensor).copy_(result)
        return tensor
