"""What a column is for. No format says so, and so the words in its path decide."""

import enum
import functools
import re


class Role(enum.Enum):
    CLOCK = enum.auto()
    """It should rise evenly."""

    NUMBERING = enum.auto()
    """It tells where an episode is stored, and so differs between copies of one."""

    LABEL = enum.auto()
    """It may well never change, as a flag, a sparse reward or an embedding of the task."""

    ACTION = enum.auto()
    STATE = enum.auto()
    OTHER = enum.auto()


# The first that fits counts. Speeds and forces are too noisy to tell whether a robot stands still.
_PATTERNS = {
    Role.CLOCK: r"\btime ?stamps?\b|\btime$|^frame index$",
    Role.NUMBERING: r"\b(index|idx|id)$",
    Role.LABEL: r"\b(is|has|rewards?|discounts?|dones?|success|terminat\w+|terminals?|truncat\w+"
    r"|timeouts?|embeddings?|language|instruction|task|tokens?|masks?|(in|ex)trinsics?)\b",
    Role.ACTION: r"\bactions?\b",
    Role.OTHER: r"\b(q?vel|velocit\w+|q?acc|accel\w*|efforts?|forces?|torques?|wrench)\b",
    Role.STATE: r"\b(obs|observations?|states?|q?pos|poses?|positions?|joints?|proprio"
    r"|eef|gripper)\b",
}


@functools.lru_cache(maxsize=4096)
def role_of(path: str) -> Role:
    words = " ".join(re.findall("[a-z]+", path.lower()))
    return next((role for role, each in _PATTERNS.items() if re.search(each, words)), Role.OTHER)
