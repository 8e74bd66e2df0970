"""Times a 64 MiB all-reduce between 2 hosts over 2 Gbit/s, with each kind of compression."""

import argparse
import statistics

from cluster import Cluster, report_of

SIZE = 64 << 20
ITERATIONS = 3
# Each way of placing the buffers also has a call to warm up, and one that is checked.
CALLS = 2 * (ITERATIONS + 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ranks-per-host", type=int, default=1)
    options = parser.parse_args()
    hosts = sorted([0, 1] * options.ranks_per_host)

    print("| Type | `ANYCCL_COMPRESS` | Time, ms | Speed-up | MiB that a host sends |")
    print("| --- | --- | ---: | ---: | ---: |")
    with Cluster(2) as cluster:
        cluster.shape("2gbit")
        for data_type in ("bf16", "f32"):
            bench = f"bench all_reduce -b {SIZE} -e {SIZE} -d {data_type} -w 1 --iters {ITERATIONS}"
            times = {}
            for compress in ("off", "fp8", "int8"):
                before = cluster.bytes_sent(0)
                reports = [
                    report_of(
                        cluster.start_ranks(hosts, f"{bench} --json", ANYCCL_COMPRESS=compress)
                    )
                    for _ in range(options.rounds)
                ]
                sent = (cluster.bytes_sent(0) - before) / (options.rounds * CALLS)
                times[compress] = statistics.median(
                    report["results"][0]["out_of_place"]["time_us"] for report in reports
                )
                print(
                    f"| `{data_type}` | `{compress}` | {times[compress] / 1e3:.0f} "
                    f"| {times['off'] / times[compress]:.2f} | {sent / 2**20:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
