"""Random generators that the program keeps, which would draw the same numbers in every worker."""

import random
import sys
from typing import Any

from headrace.data.keys import hash_ints

_MERSENNE_WORDS = 624

Home = tuple[str, str]
"""The module and the variable in which a library keeps its global generator."""

_HOMES = ("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator")


def is_generator(value: object) -> bool:
    kind = type(value)
    numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    return (
        (issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom))
        or kind in (getattr(numpy, "Generator", None), getattr(numpy, "RandomState", None))
        or kind is getattr(torch, "Generator", None)
    )


def global_generators() -> dict[Home, Any]:
    """The global generators of those libraries that are loaded."""
    found = {home: getattr(sys.modules.get(home[0]), home[1], None) for home in _HOMES}
    return {home: generator for home, generator in found.items() if generator is not None}


def _bits_of(generator: Any) -> Any:
    return getattr(generator, "bit_generator", None) or generator._bit_generator


def state_of(generator: Any) -> Any:
    """The generator's state as plain values, which can be compared."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if hasattr(generator, "manual_seed"):
        return generator.get_state().numpy().tobytes()
    bits = _bits_of(generator).state["state"]
    inner = {name: getattr(each, "tolist", lambda each=each: each)() for name, each in bits.items()}
    return sorted(inner.items())


def was_just_seeded(generator: Any) -> bool:
    """Whether nothing has been drawn since a call of its `seed` method."""
    if isinstance(generator, random.Random):
        return bool(generator.getstate()[1][-1] == _MERSENNE_WORDS)
    if hasattr(generator, "manual_seed"):
        fresh = type(generator)().manual_seed(generator.initial_seed())
        return bool(state_of(fresh) == state_of(generator))
    return bool(_bits_of(generator).state["state"].get("pos") == _MERSENNE_WORDS)


def branch(generator: Any, salt: int) -> None:
    """Moves a generator, in place, to a stream that depends on its state and on `salt`."""
    if isinstance(generator, random.Random):
        generator.seed(hash_ints(generator.getrandbits(64), salt))
    elif hasattr(generator, "manual_seed"):
        torch = sys.modules["torch"]
        draw = torch.randint(2**62, (), generator=generator, device=generator.device)
        generator.manual_seed(hash_ints(int(draw), salt))
    else:
        bits = _bits_of(generator)
        fresh = type(bits)(hash_ints(int(bits.random_raw()), salt))
        bits.__setstate__(fresh.__getstate__())  # with the seed sequence, from which it spawns
