"""Figures as text, and the start benchmark's results as a table and a chart."""

from statistics import median, quantiles


def digits(value):
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def spread(values):
    """The median, and the range."""
    limits = f" ({digits(min(values))} to {digits(max(values))})" if len(values) > 1 else ""
    return digits(median(values)) + limits


def quartiles(values):
    low, middle, high = map(digits, quantiles(values, n=4))
    return f"{middle} ({low} to {high})"


def table(results):
    times = {"first": "first output, s"}
    if any("picture" in run for runs in results.values() for run in runs):
        times["picture"] = "process to picture, s"
    heading = ["start", "runs", *times.values(), "step, ms", "peak memory, MB", "size, MB"]
    eager = [run["first"] for run in results.get("eager", ())]
    heading += ["first output / eager's"] if eager else []
    rows = [heading]
    for name, runs in results.items():
        if not runs:
            rows.append([name, "0", "failed", *[""] * (len(heading) - 3)])
            continue
        size = median(run["size"] for run in runs) / 1e6
        rows.append(
            [
                name,
                str(len(runs)),
                *(spread([run[figure] for run in runs]) for figure in times),
                spread([run["step"] * 1000 for run in runs]),
                digits(median(run["memory"] for run in runs) / 1e6),
                digits(size) if size else "",
                *([digits(median(run["first"] for run in runs) / median(eager))] if eager else []),
            ]
        )
    return markdown(rows)


def markdown(rows):
    """A table whose first row is its heading."""
    ruled = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(row)} |" for row in ruled)


def chart(results, path):
    from matplotlib.figure import Figure

    times = {name: [run["first"] for run in runs] for name, runs in results.items() if runs}
    names = sorted(times, key=lambda name: -median(times[name]))
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for row, name in enumerate(names):
        color = "#d1495b" if name.startswith("warmpipe") else "#66788a"
        axes.plot([min(times[name]), max(times[name])], [row, row], color=color)
        axes.plot(median(times[name]), row, "o", color=color)
        label = f"{digits(median(times[name]))} s"
        axes.annotate(
            label, (max(times[name]), row), (8, 0), textcoords="offset points", va="center"
        )
    axes.set_yticks(range(len(names)), names)
    axes.set_xscale("log")
    axes.margins(x=0.12)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("seconds, on a log scale: median and range")
    axes.set_title("Time to the first output, UNet of google/ddpm-cifar10-32")
    axes.grid(axis="y", alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
