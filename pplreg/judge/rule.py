"""The one rule for excuses: what an outcome amounts to, beside the reference's outcomes of the same check.

| reference   | tested: sound | tested: failed                       | tested: unsupported         |
| sound       |               |                                      | lost                        |
| failed      | mended        | inherited, if the same and no larger |                             |
| unsupported |               |                                      | skipped                     |
| none        |               | known, if the registry has it        | skipped, if the engine says |

Where a cell is empty the outcome stands as it is: it passes, fails, or is not measured.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pplreg.core.errors import Lack
from pplreg.core.outcomes import Outcome, Standing


@dataclass(frozen=True)
class Circumstances:
    may_lack: Collection[Lack] = ()  # what the reference has, and this engine lacks for an honest reason
    optional: bool = False  # the suite expects that some engines cannot run the case
    registry: bool = False  # it lists this failure
    intermittent: bool = False  # as one that need not strike, so the reference may only have been lucky


def _of_unsupported(tested: Outcome, states: Collection[str], given: Circumstances) -> Standing | None:
    if "failed" in states or tested.check not in ("run", "twin"):
        return None
    if "sound" in states:
        return "skipped" if tested.lack in given.may_lack else "lost"
    both = "unsupported" in states
    if tested.lack == "model":  # the engine would refuse a broken file in the same words
        return "skipped" if both and given.optional else None
    # A setting that the user asked for, and that never worked, is a mistake in the suite.
    asked_for = tested.lack == "setting" and tested.check == "run" and not given.optional
    return "skipped" if both or not asked_for else None


def standing(tested: Outcome, reference: Sequence[Outcome], given: Circumstances) -> Standing | None:
    states = {each.state for each in reference}
    if tested.state == "unsupported":
        return _of_unsupported(tested, states, given)
    if tested.state == "sound":
        return "mended" if "failed" in states else None
    if any(each.covers(tested) for each in reference):
        return "inherited"
    listed = tested.state == "failed" and given.registry
    return "known" if listed and (given.intermittent or not reference) else None
