"""Whether one engine is older than another, which is an honest reason to lack what that one has."""

import re

from pplreg.core.records import EngineInfo
from pplreg.engine.build.discovery import git
from pplreg.engine.engine import Engine


def is_older(engine: Engine, than: EngineInfo) -> bool:
    """By ggml's version, or else by git. Where neither tells, it is taken to be as new."""
    own, other = ([int(n) for n in re.findall(r"\d+", each.ggml or "")] for each in (engine.info, than))
    if other and own != other:
        return own < other
    source, commit = engine.build.source, engine.build.commit
    if not (source and commit and than.commit and than.commit.isalnum()):
        return False
    return bool(git(source, "rev-list", "-n1", f"{commit}..{than.commit}", "--"))
