"""What each macro does: check, launch, or check the launch that it is given."""

from collections.abc import Iterable

from .expressions import (
    KNOWN_CHECKS,
    LAST_ERROR,
    LAUNCH_FUNCTIONS,
    MAX_ARGUMENTS,
    Code,
    Launch,
    Names,
)
from .flow import Flow
from .preprocessor import Macro
from .tokens import Token

_EARLIER_LAUNCH = Launch(-1, 0, "")
_TELLING_WORDS = {"<<<", *LAST_ERROR, *LAUNCH_FUNCTIONS}


class Macros:
    """The `names` learnt from definitions. `checks` count whatever their definitions say."""

    def __init__(self, checks: Iterable[str]) -> None:
        self._given = {*KNOWN_CHECKS, *checks}
        self._not_checks: set[str] = set()
        self._wrapped_so_far: dict[str, set[int]] = {}
        every_argument = set(range(MAX_ARGUMENTS))
        self.names = Names(set(self._given), dict.fromkeys(self._given, every_argument))

    def learn(self, macro: Macro) -> tuple[dict[Launch, str], set[Launch]]:
        """Returns the findings inside the macro, and the launches left for its user to check."""
        name, names = macro.name, self.names
        findings: dict[Launch, str] = {}
        waiting, positions = {_EARLIER_LAUNCH}, set()
        if any(self._matters(token.text) for token in macro.body):
            flow = Flow(Code(macro.body, names))
            waiting, findings = flow.run(waiting), flow.findings
            positions = self._checked_arguments(macro)
        if findings.pop(_EARLIER_LAUNCH, None) or _EARLIER_LAUNCH in waiting:
            self._not_checks.add(name)
        # A macro that checks in one build and not in another is a conditional check.
        if name not in self._given:
            (names.checks.discard if name in self._not_checks else names.checks.add)(name)
            positions &= self._wrapped_so_far.get(name, positions)
            self._wrapped_so_far[name] = names.wrappers[name] = positions
            if not positions:
                del names.wrappers[name]
        if launches := waiting - {_EARLIER_LAUNCH}:
            names.launchers.add(name)
        return findings, launches

    def _matters(self, word: str) -> bool:
        names = self.names
        known = (_TELLING_WORDS, names.checks, names.wrappers, names.launchers)
        return any(word in each for each in known)

    def _checked_arguments(self, macro: Macro) -> set[int]:
        positions: set[int] = set()
        for position, parameter in enumerate(macro.parameters[:MAX_ARGUMENTS]):
            if self._checks_launch_in(macro.body, parameter.removesuffix("...") or "__VA_ARGS__"):
                end = MAX_ARGUMENTS if parameter.endswith("...") else position + 1
                positions.update(range(position, end))
        return positions

    def _checks_launch_in(self, body: list[Token], parameter: str) -> bool:
        """Puts a launch wherever the parameter is run, and sees whether all are checked."""
        tokens: list[Token] = []
        probes = set()
        for token in body:
            quoted = bool(tokens) and tokens[-1].text == "#"
            tokens.append(token)
            if token.text == parameter and not quoted:
                tokens.append(Token("<<<", token.offset))
                probes.add(token.offset)
        if not probes:
            return False
        flow = Flow(Code(tokens, self.names))
        unchecked = flow.run(set()) | flow.findings.keys()
        return probes.isdisjoint(launch.start for launch in unchecked)
