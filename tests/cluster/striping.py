"""Times an all-reduce on 2 hosts of 1 rank over several links, encrypted and in the clear."""

import argparse
import statistics

from cluster import Cluster, report_of

SIZE = 64 << 20
# Each link's Mbit/s, or 0 if it is not shaped.
NETWORKS = [[1000] * 4, [1000], [1000, 50], [50, 1000], [0], [0] * 4]


def seconds(cluster: Cluster, encrypt: str) -> float:
    bench = f"bench all_reduce -b {SIZE} -e {SIZE} -w 1 --iters 3 --json"
    report = report_of(cluster.start_ranks([0, 1], bench, ANYCCL_ENCRYPT=encrypt))
    return float(report["results"][0]["out_of_place"]["time_us"]) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    links = "each link's Mbit/s, or 0 for no limit: by default, several networks in turn"
    parser.add_argument("--links", type=int, nargs="+", help=links)
    options = parser.parse_args()

    print("| Links, Mbit/s | Clear, ms | Encrypted, ms | Share of the clear speed | Of the links |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for rates in [options.links] if options.links else NETWORKS:
        with Cluster(2, links=len(rates)) as cluster:
            for link, rate in enumerate(rates):
                if rate:
                    cluster.shape(f"{rate}mbit", link)
            rounds = [[seconds(cluster, it) for it in ("0", "auto")] for _ in range(options.rounds)]
        clear, encrypted = map(statistics.median, zip(*rounds, strict=True))
        # No algorithm can send less than the whole buffer each way.
        share = f"{SIZE * 8e-6 / sum(rates) / encrypted:.1%}" if all(rates) else "-"
        print(
            f"| {', '.join(str(rate or 'no limit') for rate in rates)} | {clear * 1e3:.1f} "
            f"| {encrypted * 1e3:.1f} | {clear / encrypted:.1%} | {share} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
