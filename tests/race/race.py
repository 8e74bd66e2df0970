"""Times anyccl beside other libraries, and prints Markdown tables. Run it on a quiet machine."""

import argparse
import functools
import json
import os
import re
import signal
import statistics
import sys
from collections.abc import Callable, Sequence

import plot
import programs
from programs import FOLDER, MPIS, ROOT
from samples import Placement, Turn, take
from tables import (
    beside,
    caption,
    ratio,
    ratio_row,
    size_label,
    speed_up,
    table,
    three_digits,
    time_row,
)

COLLECTIVES = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"]
SIZES = [16, 1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20]
# Round sizes, and just past them, where one more slice or another algorithm starts.
ROUND_SIZES = [*(1 << power for power in range(4, 25)), 3 << 20, 6 << 20, 12 << 20]
FINE_SIZES = [size + extra for size in ROUND_SIZES for extra in (0, 8)]
CALLS = ["send_recv", "all_reduce,stream"]
SUM = ["all_reduce"]
PAGE = ROOT / "docs" / "reference" / "performance.md"

Options = argparse.Namespace


def cells(collectives: Sequence[str], sizes: Sequence[int]) -> list[str | int]:
    return [word for name in collectives for size in sizes for word in (name, size)]


def compare(
    options: Options,
    collectives: Sequence[str],
    sizes: Sequence[int],
    ranks: int = 2,
    transport: str = "shm",
) -> tuple[list[Placement], list[str]]:
    """Times the C loop beside the MPIs or another commit, and gives a table for each placement."""
    peers = MPIS
    if options.against:
        build = functools.partial(programs.anyccl, transport=transport, commit=options.against)
        peers = {options.against: build}
    elif transport == "tcp":
        peers = {"Open MPI": functools.partial(programs.open_mpi, transport=transport)}
    words = cells(collectives, sizes)
    # MPICH only spins, and so takes a minute for a round that lacks cores.
    is_crowded = ranks > len(os.sched_getaffinity(0))
    turns = [Turn(programs.anyccl(ranks, transport), words, "anyccl")]
    for name, start in peers.items():
        turns.append(Turn(start(ranks), words, name, is_slow=is_crowded and name == "MPICH"))
    placements = take(turns, options.rounds, ranks)
    return placements, [beside(it, list(peers), collectives, sizes, ranks) for it in placements]


def pair(options: Options) -> list[str]:
    """two ranks beside three MPIs"""
    collectives, sizes = options.collectives or COLLECTIVES, options.sizes or SIZES
    placements, reports = compare(options, collectives, sizes)
    if not options.against:
        picture = (PAGE.parent if options.write else FOLDER) / "race.svg"
        picture.write_text(plot.draw(placements, collectives, sizes), encoding="utf-8")
        print(f"wrote {picture}", file=sys.stderr)
    return reports


def calls(options: Options) -> list[str]:
    """a grouped send and receive, and an all-reduce on a stream, beside three MPIs"""
    return compare(options, options.collectives or CALLS, options.sizes or SIZES)[1]


def crowd(options: Options) -> list[str]:
    """4 and 8 ranks, which may outnumber the cores"""
    collectives, sizes = options.collectives or SUM, options.sizes or SIZES[:-1]
    return [it for ranks in (4, 8) for it in compare(options, collectives, sizes, ranks)[1]]


def tcp(options: Options) -> list[str]:
    """loopback TCP, beside Open MPI"""
    return compare(options, options.collectives or SUM, options.sizes or SIZES, transport="tcp")[1]


def gloo(options: Options) -> list[str]:
    """PyTorch's all-reduce, beside Gloo and a backend that does nothing"""
    sizes, forms = options.sizes or SIZES, ["all_reduce", "async", "functional"]
    (times,) = take([Turn(programs.pytorch("torch"), ["gloo", options.rounds, *sizes])], rounds=1)
    rows = [
        [
            form,
            *(three_digits(times.time(it, form, sizes[0])) for it in ("anyccl", "fake")),
            *ratio_row("", [1 / (speed_up(times, ["fake"], form, sizes[0]) or 1)])[1:],
        ]
        for form in forms
    ]
    heading = [f"{size_label(sizes[0])}, microseconds", "anyccl", "`fake`", "Takes"]
    return [beside(times, ["Gloo"], forms, sizes), table(heading, rows)]


def direct(options: Options) -> list[str]:
    """anyccl.torch.all_reduce, beside DeepSpeed's through shared memory"""
    sizes = options.sizes or [1 << power for power in range(10, 25, 2)]
    turn = Turn(programs.pytorch("frameworks"), ["direct", options.rounds, *sizes])
    return [beside(it, ["DeepSpeed"], ["bf16", "f32"], sizes) for it in take([turn], rounds=1)]


def floor(options: Options) -> list[str]:
    """bare loops on memory that is already shared"""
    sizes = options.sizes or SIZES[1:]

    def report(placement: Placement) -> str:
        rows = []
        for name in ("all_reduce", "all_reduce_in_use"):
            rows += [time_row(placement, library, name, sizes) for library in ("anyccl", "floor")]
            rows.append(ratio_row("over the floor", (excess(placement, name, it) for it in sizes)))
        text = table(["2 ranks, microseconds", *map(size_label, sizes)], rows)
        if ping_pong := excess(placement, "ping_pong", 8):
            text += f"\nA put-with-signal ping-pong takes {ping_pong:.2f}x a bare one.\n"
        return caption(placement) + text

    def excess(placement: Placement, name: str, size: int) -> float | None:
        return ratio(placement.time("anyccl", name, size), placement.time("floor", name, size))

    return [report(it) for it in take([Turn(programs.bare_loops(), sizes)], options.rounds)]


def halves(options: Options) -> list[str]:
    """all-reduce of narrow floats, over f32's time for the same bytes"""
    sizes, types = options.sizes or [4 << 20, 16 << 20, 64 << 20], ["bf16", "f16", "f8e4m3"]

    def over_f32(size: int) -> list[float]:
        flags = ["-n", "2", "-b", str(size), "-e", str(size), "-d", ",".join(["f32", *types])]
        report = json.loads(programs.run(programs.anyccl_command("bench", "--json", *flags)))
        first, *others = (row["out_of_place"]["time_us"] for row in report["results"])
        return [time / first for time in others]

    rounds = [[over_f32(size) for _ in range(options.rounds)] for size in sizes]
    rows = [
        ratio_row(name, (statistics.median(run[nth] for run in runs) for runs in rounds))
        for nth, name in enumerate(types)
    ]
    return [table(["Time over f32's", *map(size_label, sizes)], rows)]


def cliffs(options: Options) -> list[str]:
    """the most by which a message takes longer than a larger one"""
    collectives, sizes = options.collectives or COLLECTIVES, sorted(options.sizes or FINE_SIZES)

    def steepest(placement: Placement, collective: str) -> list[str]:
        times = [(it, time) for it in sizes if (time := placement.time("anyccl", collective, it))]
        pairs = [(a[1] / b[1], a[0], b[0]) for nth, a in enumerate(times) for b in times[nth + 1 :]]
        if not pairs:
            return [collective, str(len(times)), "-", "-", "-"]
        excess, smaller, larger = max(pairs)
        return [
            collective,
            str(len(times)),
            *map(size_label, [smaller, larger]),
            f"**{excess:.2f}x**",
        ]

    heading = ["2 ranks", "Sizes timed", "This size", "Beside this", "Takes"]
    turn = Turn(programs.anyccl(2), cells(collectives, sizes), "anyccl")
    return [
        caption(placement) + table(heading, (steepest(placement, name) for name in collectives))
        for placement in take([turn], options.rounds)
    ]


HEATS: dict[str, Callable[[Options], list[str]]] = {
    heat.__name__: heat for heat in (pair, calls, crowd, floor, halves, cliffs, tcp, gloo, direct)
}
# The heats that can time another commit. The last does so only when it is named.
AGAINST = ["pair", "crowd", "tcp", "calls"]


def write_into_docs(heat: str, report: str) -> None:
    block = re.compile(f"(?<=<!-- ci/race {heat} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    page, found = block.subn(lambda _: report, PAGE.read_text(encoding="utf-8"), count=1)
    if not found:
        sys.exit(f"ci/race: {PAGE} has no place for {heat}")
    PAGE.write_text(page, encoding="utf-8")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="ci/race",
        description=__doc__,
        epilog="heats:\n" + "".join(f"  {name:8}{it.__doc__}\n" for name, it in HEATS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("heats", nargs="*", metavar="HEAT", help="by default, all")
    parser.add_argument("--collectives", nargs="+", choices=COLLECTIVES + CALLS, metavar="NAME")
    parser.add_argument("--sizes", nargs="+", type=positive, metavar="BYTES")
    parser.add_argument("--rounds", type=positive, default=9, help="turns that each library takes")
    aim = parser.add_mutually_exclusive_group()
    aim.add_argument("--write", action="store_true", help="put the tables and the plot in docs/")
    aim.add_argument(
        "--against",
        metavar="COMMIT",
        help="time that commit in the MPIs' place: by default in pair, crowd and tcp",
    )
    options = parser.parse_args()
    if unknown := set(options.heats) - set(HEATS):
        parser.error(f"no heat is named {min(unknown)}; choose from {', '.join(HEATS)}")
    if options.against is not None:
        if unfit := set(options.heats) - set(AGAINST):
            parser.error(f"--against takes {', '.join(AGAINST)}, and not {min(unfit)}")
        options.against = programs.commit_named(options.against)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    FOLDER.mkdir(parents=True, exist_ok=True)
    for heat in options.heats or (AGAINST[:-1] if options.against else HEATS):
        report = "\n".join(HEATS[heat](options))
        print(f"## {heat}\n\n{report}", flush=True)
        if options.write:
            write_into_docs(heat, f"\n{report}\n")


if __name__ == "__main__":
    main()
