"""How costs grow with receives, peers and addresses."""

from statistics import median

from .running import UPSTREAM, Entry, Options, program
from .table import markdown


def scale(options: Options) -> str:
    """matching, idle peers, addresses and start-up, beside their targets"""

    def measure(entry: Entry) -> dict[str, float]:
        runs = [{sample.case: sample.figure for sample in entry()} for _ in range(options.rounds)]
        return {name: median(run[name] for run in runs) for name in runs[0]}

    def ratio(name: str, base: str, unit: str) -> str:
        return f"{ours[name] / ours[base]:.2f}× ({ours[name]:.3g} against {ours[base]:.3g} {unit})"

    opening = [program("loading"), program("opening", "fabric", shared=True)]
    ours = measure(Entry(opening, options.ours()))
    for part in ("matching", "idle", "addresses"):
        ours |= measure(Entry(["prlimit", "--nofile=4096", program("scale", "fabric"), part], options.ours()))
    theirs = measure(Entry(opening, {**UPSTREAM, "FI_PROVIDER": "tcp"}))

    rows = [[f"Scale, {options.path}", "Measured", "Target"]]
    for kind, what in [("posted", "posted receives"), ("unexpected", "unexpected messages")]:
        for place in ("behind", "among"):
            cost = ratio(f"{kind}-{place}-many", f"{kind}-few", "ns")
            rows.append([f"Matching {place} 100,000 {what}, against 10", cost, "2×"])
    rows += [
        ["Latency with 250 idle peers, against none", ratio("crowded", "alone", "µs"), "1.1×"],
        ["A local peer, resident", f"{ours['peer-KiB']:.1f} KiB", "64 KiB"],
        ["An address that is never used", f"{ours['address-bytes']:.0f} bytes", "128 bytes"],
        ["Inserting a million addresses", f"{ours['insert-seconds']:.3f} s", "1 s"],
        ["The library and one endpoint, resident", f"{ours['open-MiB']:.2f} MiB", "2 MiB"],
        ["Opening them", f"{ours['open-ms']:.1f} ms", f"upstream's tcp: {theirs['open-ms']:.1f} ms"],
    ]
    return markdown(rows)
