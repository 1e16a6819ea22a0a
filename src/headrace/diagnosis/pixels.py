"""Whether decoding is the bottleneck, and which ways to decode less the pipeline has not used."""

from collections.abc import Iterator

from headrace.diagnosis.facts import Facts, Work
from headrace.graph.traits import Role

DECODING_DOMINATES = 0.5
"""The share of all work, with scaling, from which decoding is called the bottleneck."""


def _shares(facts: Facts) -> list[float]:
    total = max(1e-9, sum(facts.pixels), sum(stage.seconds for stage in facts.stages))
    return [seconds / total for seconds in facts.pixels]


def _dominates(facts: Facts) -> bool:
    images, video, scaling = _shares(facts)
    return images + video > 0 and images + video + scaling >= DECODING_DOMINATES


def blame_decoding(facts: Facts) -> str:
    """A sentence to add to a verdict, or nothing."""
    if not _dominates(facts):
        return ""
    shares = zip(("decoding images", "decoding video", "scaling"), _shares(facts), strict=True)
    parts = [f"{what} takes {share:.0%}" for what, share in shares if share >= 0.01]
    images, video, scaling = facts.pixels
    which = "Decoding" if images + video >= scaling else "Scaling"
    return f" {which} is the bottleneck: of all the work, {' and '.join(parts)}."


def pixel_advice(slowest: Work, facts: Facts) -> Iterator[str]:
    images, video, scaling = facts.pixels
    sampling = {stage.node.traits.samples for stage in facts.stages} - {None}
    if not _dominates(facts):
        if images + video and not scaling and slowest.node.traits.role is Role.MAP:
            yield (
                f"If {slowest.label} scales images, hr.resize is several times faster than Pillow. "
                "So are episode.resize, and hr.decode_image with box= and size=."
            )
    elif video > images or sampling:
        is_shuffled = any(stage.node.traits.role is Role.SHUFFLE for stage in facts.stages)
        if video > images and is_shuffled and sampling == {"by position"}:
            yield (
                "Each shuffled sample seeks in its videos. With shuffle(buffer=256) after "
                "hr.steps, samples come from a pool of episodes, and each frame is decoded once."
            )
        resize = "episodes.map(lambda episode: episode.resize(size))"
        yield (
            f"Store the scaled frames, so that samples decode nothing: {resize}.cache(path). If "
            "they are scaled already, only add cache(path)."
        )
    elif not scaling:
        yield (
            "If you crop or shrink the images, pass box= and size= to hr.decode_image. It then "
            "skips much of the work on pixels that you do not need."
        )
    else:
        yield (
            "To decode each file only once, cache(path) the images at a size that serves all your "
            "crops, and crop after the cache with hr.resize(image, size, box=...)."
        )
