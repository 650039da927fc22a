"""What to try after a profile. Each piece of advice names the rows that it follows from."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from fxmlir.diagnosis import limits, work
from fxmlir.diagnosis.profile import Profile, Timing, duration
from fxmlir.dialects.fx import native
from fxmlir.report import NativeOp, byte_count, source_lines

_MUCH = 0.3  # of the time, for advice that changes the whole model
_NOTICEABLE = 0.1  # likewise, for advice about one op
_NEAR_LIMIT = 0.5
_WORTH_ROUNDING = 1.5  # times the speed
_SLOWER = 1.25  # than eager
_LAP_SECONDS = 20e-6  # a step that takes less shows mostly the cost of timing it
_MOST_HOST_STEPS = 3

Advice = Iterator[tuple[float, str]]  # each with the share of the time that it concerns


def _share(steps: Sequence[Timing]) -> float:
    return sum(step.share for step in steps)


def _at(found: Sequence[str | None]) -> str:
    places = source_lines(found)
    return places and f" at {places}"


def _is_near_limit(step: Timing) -> bool:
    return (step.of_limit or 0) >= _NEAR_LIMIT


def _is_native_product(step: Timing) -> bool:
    return step.kernel is None and work.is_product(step.name)


def _awaits_option(step: Timing, settings: Mapping[str, Any]) -> bool:
    """Whether it is a product that was never offered to a kernel."""
    are_offered = settings.get("freeze") or settings.get("products") == "fused"
    return _is_native_product(step) and not are_offered and "bypass_ops" not in (step.reason or "")


def _about_products(profile: Profile, settings: Mapping[str, Any]) -> Advice:
    is_on_cpu = profile.device == "cpu"
    waiting = [step for step in profile.steps if _awaits_option(step, settings)]
    packing = "freeze=True, if the weights will not change, packs them for those kernels"
    if (share := _share(waiting)) >= _MUCH:
        text = f"PyTorch's products take {share:.0%} of the time. "
        if is_on_cpu:
            text += 'products="fused" makes them kernels that take in the ops around them.'
            text += f" {packing}." if any(step.weight_bytes for step in waiting) else ""
        else:
            text += 'products="fused" with autotune=True keeps ours where they are faster.'
        yield share, text
    ours = [step for step in profile.steps if step.kernel and step.operations and step.weight_bytes]
    if (share := _share(ours)) >= _MUCH and is_on_cpu and not settings.get("freeze"):
        yield share, f"Kernels that multiply by weights take {share:.0%} of the time. {packing}."


def _gain_of_bfloat16(profile: Profile) -> float:
    peak = functools.partial(limits.operations_per_second, torch.device(profile.device))
    return peak(torch.bfloat16) / peak(torch.float32)


def _about_limits(profile: Profile) -> Advice:
    """No kernel can help a product that is near a limit, so its dtypes must change."""
    near = [step for step in profile.steps if step.operations and _is_near_limit(step)]
    streams = [x for x in near if x.bound != "arithmetic" and 2 * x.weight_bytes > x.bytes]
    if (share := _share(streams)) >= _MUCH:
        read = byte_count(sum(step.weight_bytes for step in streams))
        text = f"{share:.0%} of the time goes to reading {read} of weights. "
        text += "More rows in a call, as in a larger batch, would share that."
        if _share([step for step in streams if not step.has_quantised_weights]) >= _MUCH:
            text += " Quantised weights, with freeze=True, have fewer bytes."
        yield share, text
    wide = [
        step for step in near if step.bound == "arithmetic" and step.shapes.startswith("float32")
    ]
    if (share := _share(wide)) >= _MUCH and (gain := _gain_of_bfloat16(profile)) >= _WORTH_ROUNDING:
        text = f"{share:.0%} of the time is float32 products at half this machine's peak or more. "
        text += f"In bfloat16 that peak is {gain:.1f} times as high: try that, or autocast."
        yield share, text


def _about_native_ops(profile: Profile, settings: Mapping[str, Any]) -> Advice:
    alike = defaultdict(list)
    for step in profile.steps:
        if step.kernel is None and step.reason and not _awaits_option(step, settings):
            alike[step.name, step.reason].append(step)
    for (name, reason), steps in alike.items():
        if (share := _share(steps)) >= _NOTICEABLE:
            place = _at([source for step in steps for source in step.sources])
            text = f"{name}{place} takes {share:.0%} of the time, and is not fused ({reason})."
            if "no registered decomposition" in reason:
                text += " Give it one with fxmlir.register_decomposition."
            elif reason == "draws random numbers" and settings.get("numerics") != "fast":
                text += ' numerics="fast" draws dropout and rand inside kernels.'
            yield share, text


def _about_slow_kernels(profile: Profile) -> Advice:
    for row in profile.rows:
        is_measurable = row.share >= _NOTICEABLE and row.seconds > _LAP_SECONDS * row.calls
        is_slower = row.eager_seconds and row.seconds > _SLOWER * row.eager_seconds
        if row.kernel and is_measurable and is_slower and not _is_near_limit(row):
            times = f"{duration(row.seconds)}, and its ops {duration(row.eager_seconds)}"
            text = f"{row.name}{_at(row.sources)} takes {times} in eager. "
            yield row.share, text + "bypass_ops leaves the ops that it lists to PyTorch."


def _about_host_steps(host_steps: Sequence[NativeOp]) -> Iterator[str]:
    alike = defaultdict(list)
    for entry in (entry for entry in host_steps if entry.op != native.GETITEM):
        alike[entry.op, entry.reason].append(entry.source)
    commonest = sorted(alike.items(), key=lambda item: -len(item[1]))[:_MOST_HOST_STEPS]
    for (op, reason), found in commonest:
        text = f"{len(found)} x {op}{_at(found)} splits the native call, because {reason}."
        if not op.startswith(("aten.", "py.", "kernel_")):
            text += " With fxmlir.register_decomposition, kernels could compute it."
        yield text


def of(
    profile: Profile, settings: Mapping[str, Any], host_steps: Sequence[NativeOp]
) -> tuple[str, ...]:
    """`settings` has the module's options that are not the default."""
    found = [
        *_about_products(profile, settings),
        *_about_limits(profile),
        *_about_native_ops(profile, settings),
        *_about_slow_kernels(profile),
    ]
    ranked = sorted(found, key=lambda entry: -entry[0])
    return (*(text for _, text in ranked), *_about_host_steps(host_steps))
