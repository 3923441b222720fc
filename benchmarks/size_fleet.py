"""Prints the fleet table of docs/deploy.md, from the first table of docs/performance.md.

python -m benchmarks.size_fleet
"""

from math import ceil

from benchmarks.draw_chart import read_table

IMAGES_A_SECOND = 10_000
UTILISATION = 0.7
GPUS_A_MACHINE = 8
WORKLOADS = ("tag", "caption", "photo")  # those in which every request brings a new image


def fleet_table() -> str:
    columns, models = read_table()
    lines = [
        f"| Model | Workload | Images/s on one H100 | GPUs, flat out | GPUs at {UTILISATION:.0%} "
        f"| Machines of {GPUS_A_MACHINE} |",
        "|---|---|---|---|---|---|",
    ]
    for model, servers in models.items():
        for workload in WORKLOADS:
            rate = servers["mmserve"][columns.index(f"{workload}, req/s")]
            least, gpus = (ceil(IMAGES_A_SECOND / (rate * share)) for share in (1, UTILISATION))
            cells = model, workload, rate, least, gpus, ceil(gpus / GPUS_A_MACHINE)
            lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(fleet_table())
