"""The learned model, after Braun et al.: extremely randomised trees over a launch's features."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from halfconv.models.analytical import Correction, Timing, shares
from halfconv.models.forest import Tree, mean_answer
from halfconv.models.hardware import Hardware
from halfconv.models.work import WARP, Work

# "trees" learn the quantity itself, and "residual" its ratio to what the analytical model says.
Kind = Literal["trees", "residual"]


@dataclass(frozen=True)
class Learned:
    """Its trees answer with a logarithm, for the profile's own clocks."""

    kind: Kind
    features: tuple[str, ...]
    trees: tuple[Tree, ...]

    def factor(self, features: Mapping[str, float], analytical: float) -> float:
        """By which to multiply the analytical model's answer, at any clocks."""
        answer = math.exp(mean_answer(self.trees, [features[name] for name in self.features]))
        return answer if self.kind == "residual" else answer / analytical


def paper_features(work: Work) -> dict[str, float]:
    """Braun et al.'s twelve, with instructions summed over threads."""
    floating = work.single + work.double + work.half + work.half2 + work.conversions
    arithmetic = (work.integer + floating + work.compare + work.move) * WARP
    return {
        "threads_per_block": work.threads_per_block,
        "blocks": work.blocks,
        "instructions": work.instructions * WARP,
        "special": work.special * WARP,
        "logic": work.logic * WARP,
        "control": work.control * WARP,
        "arithmetic": arithmetic,
        "barriers": work.barriers * WARP,
        "global_bytes": work.global_bytes,
        "parameter_bytes": work.parameter_bytes,
        "shared_bytes": work.shared_bytes,
        "intensity": arithmetic / max(work.global_bytes + work.parameter_bytes, 1),
    }


def own_features(work: Work) -> dict[str, float]:
    """Those on a logarithmic scale, and what they cannot see: precision and coalescing."""
    mix = {
        "single": work.single,
        "double": work.double,
        "half": work.half,
        "half2": work.half2,
        "conversions": work.conversions,
        "mma": work.mma,
        "loaded_sectors": work.loaded_sectors,
        "stored_sectors": work.stored_sectors,
    }
    return {name: math.log1p(count) for name, count in paper_features(work).items()} | {
        f"{name} per instruction": math.log1p(count / max(work.instructions, 1))
        for name, count in mix.items()
    }


def features_of(work: Work, timing: Timing, hardware: Hardware) -> dict[str, float]:
    """The launch's own, and how busy the analytical model finds each unit."""
    busy = shares(timing.queues, hardware, Correction())
    return own_features(work) | {f"busy: {name}": seconds / timing.seconds for name, seconds in busy.items()}
