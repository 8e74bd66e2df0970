"""Times anyccl beside other libraries, and prints Markdown tables. Run it on a quiet machine."""

import argparse
import functools
import json
import os
import random
import re
import signal
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import plot
import programs
import ranking
from cells import BOUNDS, CALLS, COLLECTIVES, draw, grid, named
from programs import FOLDER, MPIS, ROOT, Peers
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

SIZES = [16, 1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20]
# Round sizes, and just past them, where one more slice or another algorithm starts.
ROUND_SIZES = [*(1 << power for power in range(4, 25)), 3 << 20, 6 << 20, 12 << 20]
FINE_SIZES = [size + extra for size in ROUND_SIZES for extra in (0, 8)]
SUM = ["all_reduce"]
INPUTS = ["untouched", "fresh"]
# With hundreds of cells and six libraries, it decides how long a race takes.
SHORT_BATCH_MICROSECONDS = 1500
# A row's label, its case in growth.c, the ranks unless those are what grows, and how far it grows.
GROWTH: list[tuple[str, str, int | None, list[int]]] = [
    ("All-reduces in one group, at 2 ranks", "group", 2, [1_000, 10_000]),
    ("All-reduces queued on a stream, at 2 ranks", "queue", 2, [10_000, 100_000]),
    ("Communicators of 8 ranks, with a call on each", "communicators", 8, [100, 1_000]),
    ("Ranks that start up", "start", None, [12, 128]),
    ("Ranks in a first small all-to-all", "all_to_all", None, [12, 128]),
    ("Ranks in a kill and a shrink", "shrink", None, [25, 256]),
]
PAGE = ROOT / "docs" / "reference" / "performance.md"

Options = argparse.Namespace


def peers_of(options: Options, usual: Callable[[], Peers], transport: str = "shm") -> Peers:
    if not options.against:
        return usual()
    build = functools.partial(programs.anyccl, transport=transport, commit=options.against)
    return {options.against: build}


def compare(
    options: Options,
    collectives: Sequence[str],
    sizes: Sequence[int],
    peers: Peers,
    ranks: int = 2,
    transport: str = "shm",
) -> list[str]:
    """Times the C loop beside the peers or another commit, and gives a table for each placement."""
    peers, cells = peers_of(options, lambda: peers, transport), grid(collectives, sizes)
    # MPICH only spins, and so takes a minute for a round that lacks cores.
    is_crowded = ranks > len(os.sched_getaffinity(0))
    turns = [Turn(programs.anyccl(ranks, transport), (), cells, "anyccl")]
    for name, start in peers.items():
        turns.append(Turn(start(ranks), (), cells, name, is_slow=is_crowded and name == "MPICH"))
    placements = take(turns, options.rounds, ranks)
    return [beside(it, list(peers), collectives, sizes, ranks) for it in placements]


def rank_cells(
    options: Options, heat: str, calls: Sequence[str], inputs: Sequence[str], bounds: Sequence[int]
) -> tuple[str, list[ranking.Result]]:
    """Times each seed's cells at two ranks, beside every peer or another commit."""
    calls, inputs = options.collectives or calls, options.inputs or inputs
    libraries: Peers = {"anyccl": programs.anyccl, **peers_of(options, programs.all_peers)}
    drawn = {f"Seed {seed}": draw(seed, calls, inputs, bounds) for seed in options.seed}
    if options.sizes:
        drawn = {"The given sizes": grid(named(calls, inputs), options.sizes)}
    by_seed = {}
    for seed, cells in drawn.items():
        turns = [
            Turn(start(2), (), cells, name, batch_microseconds=SHORT_BATCH_MICROSECONDS)
            for name, start in libraries.items()
        ]
        placements = take(turns, options.rounds, retakes=options.rounds)
        by_seed[seed] = ranking.judge(placements, cells)
    results = [it for each in by_seed.values() for it in each]
    (path := FOLDER / f"{heat}.md").write_text(ranking.every_time(results), encoding="utf-8")
    print(f"wrote every time to {path}", file=sys.stderr)
    return ranking.report(by_seed, sum(map(len, drawn.values()))), results


def pair(options: Options) -> list[str]:
    """the five collectives at two ranks, beside three MPIs, oneCCL and UCC"""
    report, results = rank_cells(options, "pair", COLLECTIVES, INPUTS, BOUNDS)
    if not options.against:
        picture = (PAGE.parent if options.write else FOLDER) / "race.svg"
        picture.write_text(plot.draw(results, options.collectives or COLLECTIVES), encoding="utf-8")
        print(f"wrote {picture}", file=sys.stderr)
    return [report]


def calls(options: Options) -> list[str]:
    """every other kind of call, beside the same peers"""
    return [rank_cells(options, "calls", CALLS, ["fresh"], BOUNDS[:-1])[0]]


def busy(options: Options) -> list[str]:
    """the mean time of an all-reduce, beside a busy process on each core"""
    names = [f"{name},busy" for name in options.collectives or SUM]
    return compare(options, names, options.sizes or SIZES[:3:2], MPIS)


def interfaces(options: Options) -> list[str]:
    """one small all-reduce from C, Rust, Python and PyTorch"""
    size, forms = (options.sizes or SIZES)[0], ["all_reduce,in_place", "all_reduce,in_place,async"]
    # Python takes seconds to start, so it has all its rounds at once.
    turns = [Turn(programs.pytorch("torch"), ["interfaces", options.rounds, size], is_slow=True)]
    for name, command in (("C", programs.anyccl(2)), ("Rust", programs.rust())):
        turns.append(Turn(command, (), grid(forms, [size]), name))

    def row(placement: Placement, name: str) -> list[str]:
        own, base = placement.time(name, forms[0], size), placement.time("C", forms[0], size)
        excess = [f"{own - base:+.2f}", f"**{own / base:.2f}x**"] if own and base else ["-", "-"]
        return [
            name,
            three_digits(own),
            *excess,
            three_digits(placement.time(name, forms[1], size)),
        ]

    heading = [
        f"{size_label(size)}, microseconds",
        "Blocking",
        "Over C",
        "Takes",
        "Async and a wait",
    ]
    return [
        caption(it) + table(heading, (row(it, name) for name in ("C", "Rust", "Python", "PyTorch")))
        for it in take(turns, options.rounds)
    ]


def start(options: Options) -> list[str]:
    """a whole job that makes no call, from its launch to its end"""
    libraries: Peers = {"anyccl": programs.anyccl, **programs.all_peers()}

    def milliseconds(command: programs.Command) -> float:
        began = time.perf_counter()
        programs.run([*command, "-"])
        return (time.perf_counter() - began) * 1e3

    rounds = [[milliseconds(it(2)) for it in libraries.values()] for _ in range(options.rounds)]
    times = (three_digits(statistics.median(each)) for each in zip(*rounds, strict=True))
    return [table(["2 ranks", *libraries], [["Milliseconds", *times]])]


def growth(options: Options) -> list[str]:
    """time and memory at ten times the group, the queue, the communicators and the ranks"""

    def costs(case: str, ranks: int | None, count: int) -> list[float]:
        flags = ["-n", str(ranks or count), *["--keep-going"] * (case == "shrink")]
        command = programs.anyccl_command("run", *flags, "--", programs.growth_program())
        outputs = [
            programs.run([*command, case, str(count)], may_fail=case == "shrink").split()
            for _ in range(options.rounds if ranks == 2 else 1)
        ]
        if not all(outputs):
            sys.exit(f"ci/race: {case} has failed at {count}")
        return [statistics.median(map(float, each)) for each in zip(*outputs, strict=True)]

    rows = []
    for label, case, ranks, counts in GROWTH:
        counts = options.sizes or counts
        small, large = (costs(case, ranks, count) for count in (counts[0], counts[-1]))
        rows.append(
            [
                label,
                f"{counts[0]:,} and {counts[-1]:,}",
                " and ".join(three_digits(it[0] * 1e3) for it in (small, large)),
                f"**{large[0] / small[0]:.1f}x**",
                " and ".join(f"{it[1] / 1024:.1f}" for it in (small, large)),
                " and ".join(f"{it[2]:,.0f}" for it in (small, large)),
            ]
        )
    return [table(["What grows", "To", "Milliseconds", "Takes", "MiB added", "Descriptors"], rows)]


def crowd(options: Options) -> list[str]:
    """4 and 8 ranks, which may outnumber the cores"""
    collectives, sizes = options.collectives or SUM, options.sizes or SIZES[:-1]
    return [it for ranks in (4, 8) for it in compare(options, collectives, sizes, MPIS, ranks)]


def tcp(options: Options) -> list[str]:
    """loopback TCP, in the clear and encrypted, beside Open MPI"""
    peers: Peers = {"Open MPI": functools.partial(programs.open_mpi, transport="tcp")}
    collectives, sizes = options.collectives or SUM, options.sizes or SIZES
    if options.against:
        return compare(options, collectives, sizes, peers, 2, "tcp")
    cells = grid(collectives, sizes)
    turns = [
        Turn(["env", f"ANYCCL_ENCRYPT={setting}", *programs.anyccl(2, "tcp")], (), cells, name)
        for name, setting in (("anyccl", 0), ("encrypted", 1))
    ]
    turns.append(Turn(peers["Open MPI"](2), (), cells, "Open MPI"))

    def report(placement: Placement) -> str:
        rows = []
        for name in collectives:
            rows.append(time_row(placement, "encrypted", name, sizes))
            for label, other in ("over Open MPI", "Open MPI"), ("over the clear", "anyccl"):
                times = [
                    [placement.time(it, name, size) for it in (other, "encrypted")]
                    for size in sizes
                ]
                rows.append(ratio_row(f"speed {label}", (ratio(*it) for it in times)))
        encrypted = table(["2 ranks, microseconds", *map(size_label, sizes)], rows)
        return f"{beside(placement, ['Open MPI'], collectives, sizes)}\n{encrypted}"

    return [report(it) for it in take(turns, options.rounds)]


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
    turn = Turn(programs.anyccl(2), (), grid(collectives, sizes), "anyccl")
    return [
        caption(placement) + table(heading, (steepest(placement, name) for name in collectives))
        for placement in take([turn], options.rounds)
    ]


HEATS: dict[str, Callable[[Options], list[str]]] = {
    heat.__name__: heat
    for heat in (pair, calls, busy, interfaces, start, growth)
    + (crowd, floor, halves, cliffs, tcp, gloo, direct)
}
# The heats that can time another commit. The last two do so only when they are named.
AGAINST = ["pair", "crowd", "tcp", "calls", "busy"]
# The others have 9.
ROUNDS = {"pair": 3, "calls": 3, "busy": 3, "start": 3}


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
        epilog="heats:\n" + "".join(f"  {name:12}{it.__doc__}\n" for name, it in HEATS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("heats", nargs="*", metavar="HEAT", help="by default, all")
    add = parser.add_argument
    add("--collectives", nargs="+", metavar="NAME", help="calls, as tests/race/loop.c names them")
    add("--seed", nargs="+", type=int, help="of pair's and calls' cells: by default, a new one")
    add("--sizes", nargs="+", type=positive, metavar="BYTES", help="in growth, two counts")
    add("--inputs", nargs="+", choices=INPUTS, help="by default both in pair, and fresh in calls")
    add("--rounds", type=positive, help="turns that each library takes: by default 3 or 9")
    aim = parser.add_mutually_exclusive_group()
    aim.add_argument("--write", action="store_true", help="put the tables and the plot in docs/")
    aim.add_argument(
        "--against",
        metavar="COMMIT",
        help="time that commit in the peers' place: by default in pair, crowd and tcp",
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
    options.seed, rounds = options.seed or [random.randrange(10_000)], options.rounds
    for heat in options.heats or (AGAINST[:-2] if options.against else HEATS):
        options.rounds = rounds or ROUNDS.get(heat, 9)
        report = "\n".join(HEATS[heat](options))
        print(f"## {heat}\n\n{report}", flush=True)
        if options.write:
            write_into_docs(heat, f"\n{report}\n")


if __name__ == "__main__":
    main()
