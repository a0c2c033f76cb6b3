"""Check and time embedding on a GPU, offline, in under eight minutes: `python -m benchmarks.gpu_embedding`."""

import sys
from collections.abc import Iterator

from benchmarks.gpu_case import KINDS, Case
from benchmarks.gpu_command import main
from benchmarks.schedule import Row, Schedule, Slot, Step, call
from slidewise.engine.workers.process import ENVIRONMENT

LIBRARIES = {"nvimgcodec": ["nvidia.nvimgcodec"], "cucim": ["cucim"]}
AT_20X, AT_40X, YCBCR, JPEG2000 = KINDS
CHECKS_S = 165
# Each of these compiles, so they run side by side. The other commands' GPU tests are not among them.
TESTS = {
    "kernels and decoders": ["tests/kernels/test_kernels.py", "tests/engine/pipeline/test_decoders.py"],
    "pipeline": ["tests/engine/pipeline/test_gpu_path.py"],
    "encoders": ["tests/engine/encoders/test_replay.py", "-k", "not ctranspath"],
    "CTransPath": ["tests/engine/encoders/test_replay.py", "-k", "ctranspath"],
}


def plan(case: Case) -> list[Slot]:
    shared = {"HF_HUB_OFFLINE": "1"} | ({} if case.device == "cuda" else {"TRITON_INTERPRET": "1"})

    def step(title: str, seconds: float, function: str, needs: list[str] | None = None, **arguments: object) -> Step:
        command = call(f"benchmarks.gpu_{function}", case=vars(case), **arguments)
        return Step(title, seconds, command, needs or (), shared | ENVIRONMENT)

    def check(title: str, *arguments: str, needs: list[str]) -> Step:
        return Step(title, CHECKS_S, [sys.executable, *arguments], needs, shared | ENVIRONMENT)

    untimed = [
        *(
            check(f"pytest -m gpu: {name}", "-m", "pytest", "-qm", "gpu", *files, needs=["pytest"])
            for name, files in TESTS.items()
        ),
        check("slidewise doctor", "-c", "from slidewise.cli.main import main; main()", "doctor", needs=[]),
        *(
            step(f"{name} against OpenSlide", CHECKS_S, "checks:decoder_against_openslide", needs, name=name)
            for name, needs in LIBRARIES.items()
        ),
        *(
            step(f"fidelity, --decoder {name}", CHECKS_S, "checks:fidelity", LIBRARIES.get(name), decoder=name)
            for name in ("auto", *LIBRARIES)
        ),
        step("pipelined against serial", CHECKS_S, "checks:pipelined_against_serial", ["triton"]),
        *(step(f"make slides, {kind}", CHECKS_S, "case:make_slides", kind=kind) for kind in KINDS),
        *(
            step(f"compile {name}", CHECKS_S, "timings:encoder_alone", name=name, timed=False)
            for name in case.sizes.encoders
        ),
    ]
    return [
        untimed,
        step("limits", 10, "timings:limits"),
        step("embed, ResNet-50", 45, "timings:whole", name="ResNet-50", kinds=[AT_20X, AT_40X, YCBCR, JPEG2000]),
        step("baseline", 42, "timings:baseline", kinds=[AT_20X, AT_40X, JPEG2000]),
        step("ResNet-50 alone", 14, "timings:encoder_alone", name="ResNet-50"),
        step("embed, CTransPath", 22, "timings:whole", name="CTransPath", kinds=[AT_20X]),
        step("embed, ViT-L", 50, "timings:whole", name="ViT-L", kinds=[AT_20X, AT_40X]),
        step("ViT-L alone", 24, "timings:encoder_alone", name="ViT-L"),
        step("stages alone", 25, "timings:stages", ["triton"]),
        step("CTransPath alone", 16, "timings:encoder_alone", name="CTransPath"),
        *(
            step(
                f"embed, --decoder {name}",
                19,
                "timings:whole",
                LIBRARIES.get(name),
                name="ResNet-50",
                kinds=[AT_20X, AT_40X],
                decoder=name,
            )
            for name in ("cpu", *LIBRARIES)
        ),
    ]


def targets(rows: list[Row]) -> Iterator[tuple[str, float | None, float | None]]:
    """Each target, what was measured, and what it asks for; None where a step did not get that far."""

    def best(what: str, times: float = 1) -> float | None:
        return max((times * row["rate"] for row in rows if row.get("what") == what and "rate" in row), default=None)

    for kind, rate in ((AT_20X, 20_000), (AT_40X, 12_000)):
        ours = best(f"ResNet-50, {kind}")
        bounds = [best(f"baseline, {kind}", 5), best("ResNet-50 alone", 0.9)]
        asked = None if None in bounds else min(filter(None, bounds))
        yield f"ResNet-50, {kind}: 5x the baseline, or 90% of the encoder", ours, asked
        yield f"ResNet-50, {kind}", ours, rate
    yield f"CTransPath, {AT_20X}", best(f"CTransPath, {AT_20X}"), 10_000
    for kind in (AT_20X, AT_40X):
        yield f"ViT-L, {kind}: 90% of the encoder", best(f"ViT-L, {kind}"), best("ViT-L alone", 0.9)
    yield f"ResNet-50, {JPEG2000}: 5x the baseline", best(f"ResNet-50, {JPEG2000}"), best(f"baseline, {JPEG2000}", 5)


def judge(schedule: Schedule) -> None:
    for what, rate, asked in list(targets(schedule.rows)):
        result = "not measured" if rate is None or asked is None else "met" if rate >= asked else "MISSED"
        schedule.add("target", what=what, rate=rate, asked=asked, result=result)
    start_up = next((row["seconds"] for row in schedule.rows if row.get("what") == "ResNet-50, start-up"), None)
    result = "not measured" if start_up is None else "met" if start_up < 10 else "MISSED"
    schedule.add("target", what="start-up with a warm cache", seconds=start_up, asked=10, result=result)


if __name__ == "__main__":
    main("embedding", __doc__, plan, judge)
