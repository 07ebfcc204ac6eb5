"""Launches and launch checks within one statement."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from .tokens import Token, pair_brackets

# PyTorch's, and the helpers of NVIDIA's samples.
KNOWN_CHECKS = {
    "C10_CUDA_KERNEL_LAUNCH_CHECK",
    "TORCH_CUDA_KERNEL_LAUNCH_CHECK",
    "getLastCudaError",
    "__getLastCudaError",
    "printLastCudaError",
}
LAST_ERROR = {"cudaGetLastError", "cudaPeekAtLastError"}
LAUNCH_FUNCTIONS = {
    "cudaLaunchKernel",
    "cudaLaunchKernelEx",
    "cudaLaunchKernelExC",
    "cudaLaunchCooperativeKernel",
}
_WAITS = {"cudaDeviceSynchronize", "cudaStreamSynchronize", "cudaThreadSynchronize"}
_DISCARDS: tuple[list[str], ...] = (
    [],
    ["(", "void", ")"],
    ["void", "("],
    ["static_cast", "<", "void", ">", "("],
    ["std", "::", "ignore", "="],
)
_LONGEST_PREFIX = 8
MAX_ARGUMENTS = 127  # The most that C promises a macro.


class Launch(NamedTuple):
    """A launch, from offset `start` to `end` in the source."""

    start: int
    end: int
    description: str


@dataclass
class Names:
    """What counts as a check, and the macros that leave their launch for the user to check.

    `wrappers` check after running an argument. Each has the positions of such arguments.
    """

    checks: set[str]
    wrappers: dict[str, set[int]] = field(default_factory=dict)
    launchers: set[str] = field(default_factory=set)
    used_launchers: set[str] = field(default_factory=set)


class Statement(NamedTuple):
    """A statement's token indices. `own` leaves out nested bodies. A condition is `tested`."""

    own: list[int]
    block_end: int
    function_end: int
    tested: bool = False


class Code:
    """The tokens of one unit, with their brackets matched."""

    def __init__(self, tokens: list[Token], names: Names) -> None:
        self.tokens = tokens
        self.names = names
        self.words = [token.text for token in tokens]
        self.closer = pair_brackets(self.words)
        self._next_mention = self._link_mentions()
        self._wrapped = self._find_wrapped()

    def word(self, index: int) -> str:
        return self.words[index] if 0 <= index < len(self.words) else ""

    def launches(self, statement: Statement) -> list[Launch]:
        """The statement's launches, less those whose own status it checks."""
        found = []
        for index in statement.own:
            word, start = self.words[index], index
            if word == "<<<" and self.word(index - 1) != "operator":
                start = self._kernel_name(index)
                named = self.words[start].isidentifier()
                description = f"launch of '{self.words[start]}'" if named else "kernel launch"
            elif word in LAUNCH_FUNCTIONS and self._is_call(index):
                if self._result_is_used(index, statement):
                    continue
                description = f"call of '{word}'"
            elif word in self.names.launchers and not self._is_declared(index):
                self.names.used_launchers.add(word)
                if index != statement.own[0] and self.word(index - 1) == "(":
                    continue  # Wrapped, as in CHECK(LAUNCH(...)).
                description = f"launch in macro '{word}'"
            else:
                continue
            if index in self._wrapped:
                continue
            end = self.tokens[statement.own[-1]].offset
            found.append(Launch(self.tokens[start].offset, end, description))
        return found

    def is_check(self, statement: Statement) -> bool:
        """Whether the statement always checks, before it launches anything."""
        for index in statement.own:
            word = self.words[index]
            if word in self.names.checks:
                return True
            if word in LAST_ERROR and self._is_call(index):
                return self._result_is_used(index, statement)
            if word in ("&&", "||", "?", "<<<") or word in LAUNCH_FUNCTIONS:
                break
        return False

    def reads_last_error(self, statement: Statement) -> bool:
        return any(self.words[index] in LAST_ERROR for index in statement.own)

    def may_precede_check(self, statement: Statement) -> bool:
        """Whether the statement may come between a launch and its check."""
        # Waiting for the kernel, or declaring the status, leaves the launch's error in place.
        words = [self.words[index] for index in statement.own]
        declares_status = len(words) <= 5 and words[:1] in (["cudaError_t"], ["cudaError"])
        return (declares_status and "(" not in words) or not _WAITS.isdisjoint(words)

    def _find_wrapped(self) -> set[int]:
        """The tokens of the arguments that a wrapper checks."""
        wrapped: set[int] = set()
        for call, word in enumerate(self.words):
            if word not in self.names.wrappers or self.word(call + 1) != "(" or call in wrapped:
                continue
            position, index = 0, call + 2
            while index < self.closer[call + 1]:
                after = self.closer.get(index, index) + 1
                position += self.words[index] == ","
                if position in self.names.wrappers[word]:
                    wrapped.update(range(index, after))
                index = after
        return wrapped

    def _link_mentions(self) -> dict[int, int]:
        places: dict[str, list[int]] = {}
        for index, word in enumerate(self.words):
            if word.isidentifier():
                places.setdefault(word, []).append(index)
        return {here: there for each in places.values() for here, there in pairwise(each)}

    def _is_declared(self, index: int) -> bool:
        before = self.word(index - 1)
        return before.isidentifier() and before not in ("return", "else", "do")

    def _is_call(self, index: int) -> bool:
        return not self._is_declared(index) and self.word(index + 1) in ("(", "<")

    def _kernel_name(self, chevrons: int) -> int:
        """Returns the index of the kernel's name, before any template arguments."""
        # With no name to find, it stays at the chevrons.
        depth = 0
        for index in range(chevrons - 1, -1, -1):
            word = self.words[index]
            if word in ("<<<", ";", "{", "}"):
                break
            depth += (word == ">") - (word == "<")
            if depth <= 0 and word != "<":
                return index if word.isidentifier() else chevrons
        return chevrons

    def _result_is_used(self, call: int, statement: Statement) -> bool:
        first, last = statement.own[0], statement.own[-1]
        if statement.tested or call - first > _LONGEST_PREFIX:
            return True
        prefix = self.words[first:call]
        if prefix[-1:] == ["::"]:
            prefix.pop()
        if prefix in _DISCARDS:
            return self.word(self.closer.get(call + 1, call) + 1) in ("==", "!=", "?", "&&", "||")
        if prefix[-1] != "=" or not all(word.isidentifier() for word in prefix[:-1]):
            return True
        # The status went into a plain variable, which something must go on to read.
        variable = first + len(prefix) - 2
        scope_end = statement.block_end if variable > first else statement.function_end
        mention = self._next_mention.get(variable, scope_end)
        overwritten = mention == last + 1 and self.word(mention + 1) == "="
        return mention < scope_end and not overwritten
