"""What holds a piece of GPU memory, as typed data, and that in words."""

import enum
from typing import NamedTuple


class Role(enum.Enum):
    """The kinds of holder."""

    VARIABLE = enum.auto()
    PARAMETERS = enum.auto()
    GRADIENTS = enum.auto()
    OPTIMIZER_STATE = enum.auto()
    COLLECTION = enum.auto()  # many arrays in one container
    LOCAL = enum.auto()  # an array, or a few, in a function that has failed
    ACTIVATIONS = enum.auto()
    GRAPH = enum.auto()
    IPYTHON = enum.auto()  # a displayed value, or what %run has kept
    TRACEBACK = enum.auto()
    GARBAGE = enum.auto()
    WORKSPACE = enum.auto()
    CACHE = enum.auto()
    FREED = enum.auto()  # by the exception, as it left the failed line
    PINNED = enum.auto()  # free memory in a block that is partly in use
    UNTRACED = enum.auto()


_WORDS = {
    Role.PARAMETERS: "the parameters of {name}",
    Role.GRADIENTS: "the gradients of {name}",
    Role.OPTIMIZER_STATE: "the state of {name}",
    Role.COLLECTION: "{name}, {contents}",
    Role.LOCAL: "{name}, {contents}",
    Role.ACTIVATIONS: "the activations of the forward pass",
    Role.GRAPH: "the autograd graph behind {name}",
    Role.TRACEBACK: "the last traceback",
    Role.GARBAGE: "garbage that reference cycles kept alive",
    Role.WORKSPACE: "cuBLAS's workspace",
    Role.CACHE: "{name}'s cache",
    Role.FREED: "arrays that the failed line had made, and that are free again",
    Role.PINNED: "free, but in blocks with other arrays",
    Role.UNTRACED: "not traced to a variable",
}


class Label(NamedTuple):
    """One holder of memory."""

    role: Role
    name: str = ""
    contents: str = ""  # such as `a list of 12 tensors`
    function: str = ""  # the failed function whose local it is
    is_older: bool = False  # that function failed before the error that is being reported
    pinned_by: "Label | None" = None

    def __str__(self) -> str:
        if self.pinned_by is not None:
            return f"free, but in one block with {self.pinned_by}"
        words = _WORDS.get(self.role, "{name}").format(name=self.name, contents=self.contents)
        if self.function:
            words += f" in {self.function}"
        return f"{words}, kept by the last traceback" if self.is_older else words
