"""The statement that runs after each launch, on every path.

The walk carries the launches that are waiting for their check. A check clears them, control flow
passes them on, and any other statement makes them findings.
"""

from dataclasses import dataclass, field, replace

from ..core.errors import UsageError
from .expressions import Code, Launch, Statement

MAX_NESTING = 100
UNCHECKED = "has no launch check after it"
UNTESTED = "is followed by a read of the last error that is not always checked"

_KEYWORDS = {"if", "else", "for", "while", "do", "switch", "case", "return", "break", "#if"}
_CONTINUES_AFTER_BRACE = {";", ",", "(", ".", ")"}

Waiting = set[Launch]


@dataclass(frozen=True)
class _Scope:
    end: int
    function_end: int
    depth: int = 0
    breaks: Waiting = field(default_factory=set)
    continues: Waiting = field(default_factory=set)


def _merge(one: Waiting, other: Waiting) -> Waiting:
    # Growing the larger set keeps long chains of branches linear.
    smaller, larger = sorted((one, other), key=len)
    larger |= smaller
    return larger


class Flow:
    """The paths from statement to statement."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self.findings: dict[Launch, str] = {}
        self._at = 0

    def run(self, waiting: Waiting) -> Waiting:
        """Fills in `findings`, and returns the launches still waiting at the end of the code."""
        end = len(self.code.words)
        scope = _Scope(end, end)
        waiting = self._sequence(0, scope, waiting)
        self._report(scope.breaks | scope.continues)
        return waiting

    def _report(self, waiting: Waiting, problem: str = UNCHECKED) -> None:
        self.findings.update(dict.fromkeys(waiting, problem))

    def _peek(self, scope: _Scope) -> str:
        return self.code.words[self._at] if self._at < scope.end else ""

    def _sequence(self, start: int, scope: _Scope, waiting: Waiting) -> Waiting:
        self._at = start
        while self._at < scope.end:
            waiting = self._statement(scope, waiting)
        self._at = scope.end + 1
        return waiting

    def _block(self, scope: _Scope, waiting: Waiting) -> Waiting:
        return self._sequence(self._at + 1, replace(scope, end=self._closer(scope)), waiting)

    def _closer(self, scope: _Scope) -> int:
        return min(self.code.closer[self._at], scope.end)

    def _statement(self, scope: _Scope, waiting: Waiting) -> Waiting:
        if scope.depth > MAX_NESTING:
            raise UsageError(f"statements are nested more than {MAX_NESTING} deep")
        scope = replace(scope, depth=scope.depth + 1)
        self._skip_labels(scope)
        word = self._peek(scope)
        if word == "{":
            return self._block(scope, waiting)
        if word == "#if":
            return self._alternatives(scope, waiting)
        if word == "if":
            return self._if(scope, waiting)
        if word in ("for", "while", "switch", "do"):
            return self._breakable(scope, waiting)
        if word == "catch":
            self._at += 1
            self._condition(scope, set())
            return _merge(waiting, self._statement(scope, set()))
        if word in ("", ";", "else", "try", "break", "continue"):
            self._at += 1
            if word in ("break", "continue"):
                self._at += self._peek(scope) == ";"
                (scope.breaks if word == "break" else scope.continues).update(waiting)
                return set()
            return waiting
        waiting = self._expression(scope, waiting)
        if word in ("return", "throw", "goto"):
            self._report(waiting)
            return set()
        return waiting

    def _skip_labels(self, scope: _Scope) -> None:
        while True:
            word = self._peek(scope)
            if word == "case":
                while self._peek(scope) not in ("", ":", ";", "{"):
                    self._at += 1
                self._at += self._peek(scope) == ":"
            elif word.isidentifier() and self.code.word(self._at + 1) == ":":
                self._at += 2
            elif word == "_Pragma" and self.code.word(self._at + 1) == "(":
                self._at = self.code.closer[self._at + 1] + 1
            elif word == "[" and self.code.word(self._at + 1) == "[":
                self._at = self._closer(scope) + 1
            else:
                return

    def _if(self, scope: _Scope, waiting: Waiting) -> Waiting:
        leaving: Waiting = set()
        while True:
            self._at += 1
            self._at += self._peek(scope) == "constexpr"
            leaving = _merge(leaving, self._condition(scope, waiting))
            leaving, waiting = _merge(leaving, self._statement(scope, set())), set()
            if self._peek(scope) != "else":
                return leaving
            self._at += 1
            if self._peek(scope) != "if":
                return _merge(leaving, self._statement(scope, set()))

    def _breakable(self, scope: _Scope, waiting: Waiting) -> Waiting:
        """Walks a loop or a switch, and returns the launches that are waiting after it."""
        # A check after a loop covers its body: CUDA keeps the error until it is read.
        keyword = self._peek(scope)
        self._at += 1
        if keyword != "do":
            waiting = self._condition(scope, waiting)
        continues = scope.continues if keyword == "switch" else set()
        body = replace(scope, breaks=set(), continues=continues)
        waiting = self._statement(body, waiting)
        if keyword != "switch":
            waiting = _merge(waiting, continues)
        if keyword == "do" and self._peek(scope) == "while":
            self._at += 1
            if self._peek(scope) == "(":
                self._at = self._closer(scope) + 1
            self._at += self._peek(scope) == ";"
        return _merge(waiting, body.breaks)

    def _alternatives(self, scope: _Scope, waiting: Waiting) -> Waiting:
        """Walks the branches of an `#if`, and returns the launches that are waiting after it."""
        # Each branch starts with one stand-in for the waiting launches, to avoid copying them.
        end = self._closer(scope)
        stand_in = Launch(-2 - self._at, 0, "")
        leaving: Waiting = set()
        while self._at < end:
            start = stop = self._at + 1
            while stop < end and self.code.words[stop] != "#else":
                stop = self.code.closer.get(stop, stop) + 1
            stop = min(stop, end)
            branch = replace(scope, end=stop)
            leaving = _merge(leaving, self._sequence(start, branch, {stand_in}))
            self._at = stop
        self._at = end + 1
        jumps = [each for each in (scope.breaks, scope.continues) if stand_in in each]
        passed_on = stand_in in leaving
        for each in (*jumps, leaving):
            each.discard(stand_in)
        if stand_in in self.findings:
            self._report(waiting, self.findings.pop(stand_in))
        elif jumps:
            jumps[0].update(waiting)
        elif passed_on:
            return _merge(leaving, waiting)
        return leaving

    def _condition(self, scope: _Scope, waiting: Waiting) -> Waiting:
        if self._peek(scope) != "(":
            return waiting
        end = self._closer(scope)
        self._at += 1
        waiting = self._expression(replace(scope, end=end), waiting, tested=True)
        self._at = end + 1
        return waiting

    def _expression(self, scope: _Scope, waiting: Waiting, tested: bool = False) -> Waiting:
        own, from_bodies = self._scan(scope, to_the_end=tested)
        statement = Statement(own, scope.end, scope.function_end, tested)
        launches = _merge(from_bodies, set(self.code.launches(statement)))
        if not waiting or self.code.is_check(statement):
            return launches
        if not (launches or tested) and self.code.may_precede_check(statement):
            return waiting
        self._report(waiting, UNTESTED if self.code.reads_last_error(statement) else UNCHECKED)
        return launches

    def _scan(self, scope: _Scope, to_the_end: bool) -> tuple[list[int], Waiting]:
        """Reads one statement: its own tokens, and the launches that its bodies leave waiting."""
        code, start = self.code, self._at
        own: list[int] = []
        waiting: Waiting = set()
        brackets_end = scope.end if to_the_end else -1
        while word := self._peek(scope):
            index = self._at
            outermost = index > brackets_end
            if outermost and own and self._starts_statement(start, index):
                break
            if word == "{" or (word == "(" and self._holds_statements(scope)):
                # A macro's or an argument's body runs now. A function's or a stored one does not.
                runs_now = (
                    not outermost
                    or word == "("
                    or code.words[start].isupper()
                    or code.word(code.closer[index] + 1) == "("
                )
                waiting = _merge(waiting, self._body(scope, runs_now))
                if outermost and self._peek(scope) not in _CONTINUES_AFTER_BRACE:
                    break
                continue
            own.append(index)
            self._at += 1
            if outermost and word == ";":
                break
            if outermost and word in ("(", "["):
                brackets_end = code.closer[index]
        return own, waiting

    def _starts_statement(self, start: int, index: int) -> bool:
        """Whether a new statement starts at `index`, as after a macro with no semicolon."""
        code, word = self.code, self.code.words[index]
        if word in _KEYWORDS:
            return True
        after_call = code.word(start + 1) == "(" and code.closer[start + 1] == index - 1
        after_name = index == start + 1 and code.words[start] in code.names.checks
        is_next_check = word in code.names.checks and code.words[index - 1] == ")"
        return word.isidentifier() and (after_call or after_name or is_next_check)

    def _holds_statements(self, scope: _Scope) -> bool:
        """Whether parentheses hold statements, as in DISPATCH(type, launch; check;)."""
        index, end = self._at + 1, self._closer(scope)
        while index < end and self.code.words[index] != ";":
            index = self.code.closer.get(index, index) + 1
        return index < end

    def _body(self, scope: _Scope, runs_now: bool) -> Waiting:
        end = self._closer(scope)
        body = _Scope(end, scope.function_end if runs_now else end, scope.depth)
        waiting = self._sequence(self._at + 1, body, set())
        waiting = _merge(waiting, body.breaks | body.continues)
        if runs_now:
            return waiting
        self._report(waiting)
        return set()
