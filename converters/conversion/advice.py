"""Tries the flags that a refusal suggests before the user sees it, and puts first those that work."""

import contextlib
from collections.abc import Callable, Iterator

from converters.conversion import suggestions, trial
from converters.conversion.suggestions import Flags, Suggestion
from converters.model.options import Options
from pipeline.base.errors import DataError, UsageError

_TRIALS = 24
_SHOWN = 3
_SKIP: Flags = (("--on-error", "skip"),)

Run = Callable[[Options, str], trial.Outcome]  # a trial with these options, for this refusal


@contextlib.contextmanager
def tried(options: Options, run: Run) -> Iterator[None]:
    """Rewords a refusal that is raised inside."""
    try:
        yield
    except (UsageError, DataError) as error:
        if type(error) in (UsageError, DataError) and not getattr(error, "__notes__", None):  # not the transform's
            error.args = (_Adviser(options, run, str(error)).reworded(),)
        raise


def _to_try(message: str) -> list[Suggestion]:
    """None if the first needs what only the user knows, since the others are then mere ways round it."""
    found = [own for sentence in suggestions.sentences(message) for own in suggestions.within(sentence)]
    if not found or not found[0].is_complete:
        return []
    return list({own.flags: own for own in found if own.is_complete}.values())


class _Adviser:
    def __init__(self, options: Options, run: Run, message: str) -> None:
        self._options, self._run, self._message = options, run, message
        self._trials_left = _TRIALS
        self._obstacle = ""

    def reworded(self) -> str:
        candidates, failures = _to_try(self._message), []
        advice: list[str] = []
        for suggestion in candidates:
            if len(advice) >= _SHOWN and suggestion.flags != _SKIP:
                continue
            self._obstacle, purpose = "", suggestion.purpose and f",{suggestion.purpose}"
            if result := self._follow(suggestion.flags):
                advice.append(f"{suggestions.text_of(result[0])}, which gives {result[1]}{purpose}.")
            elif suggestion.flags == _SKIP:
                failures.append("With --on-error skip, no episode of the sample is left.")
            else:
                failures.append(f"{suggestions.text_of(suggestion.flags)} is not enough: {self._obstacle}")
        if not candidates:
            return self._message
        worded = [f"{'Or pass' if place else 'Pass'} {text}" for place, text in enumerate(advice)]
        return self._with(" ".join(worded or failures[:1]))

    def _follow(self, flags: Flags) -> tuple[Flags, trial.Outcome] | None:
        """Goes on as a user would: if the flags lead to another refusal, its advice is added."""
        if self._trials_left <= 0:
            return None
        self._trials_left -= 1
        try:
            options = suggestions.applied(self._options, flags)
            return flags, self._run(options, self._message)
        except Exception as error:  # whatever a trial meets, the user's own error matters more
            message = str(error)
        self._obstacle = self._obstacle or message.replace("Pass ", "Try ")
        if flags == _SKIP:
            return None
        further = [own.flags for own in _to_try(message) if own.flags != _SKIP and not set(own.flags) <= set(flags)]
        return next(filter(None, (self._follow(flags + more) for more in further[:2])), None)

    def _with(self, advice: str) -> str:
        """The message, with this advice in the place of the sentences that only suggested flags."""
        parts = []
        for sentence in suggestions.sentences(self._message):
            found = suggestions.within(sentence)
            if found and advice:
                parts.append(f" {advice}")
                advice = ""
            is_replaced = sentence.lstrip().startswith(("Pass ", "Give ")) and all(own.is_complete for own in found)
            if not (found and is_replaced):
                parts.append(sentence.replace("Pass --", "Or pass --") if found else sentence)
        return "".join(parts).strip()
