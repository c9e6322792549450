"""Time uopc beside its peers, and print Markdown tables of their times and ratios.

Every peer has a process of its own, and they take turns. A time is the median of a peer's rounds,
and a ratio the median of those within each round. Results are compared first, and a peer that
disagrees gets no figure. The exit status is 1 if uopc fails or disagrees. UOPC_* settings are
passed on.

    python -m benchmarks speed kernels -w matmul,mlp -p torch,numpy --quick
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.peers import PEERS, RIVALS
from benchmarks.race import Effort
from benchmarks.report import Report, draw_chart
from benchmarks.sections import SECTIONS, Context
from uopc.runtime.cpu import CPUDevice

FULL, QUICK = Effort(rounds=7, seconds=0.3), Effort(rounds=3, seconds=0.1)
QUICK_RIVALS = ("torch", "jax", "numpy")  # The others take seconds to compile each workload.


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    def words(text: str) -> list[str]:
        return [word for word in text.split(",") if word not in ("", "none")]

    listing = (f"  {name:13} {section.__doc__}" for name, section in SECTIONS.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["sections:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help="by default all, or speed with --quick")
    add("-w", "--workloads", type=words, default=[], help="parts of names, with commas between")
    add("-p", "--peers", type=words, help=f"some of {','.join(RIVALS)}, or none")
    add("-q", "--quick", action="store_true", help=f"short rounds, and {','.join(QUICK_RIVALS)}")
    add("--seed", type=int, default=0, help="of the sweep's shapes and the jobs' lengths")
    add("--markdown", type=Path, metavar="FILE", help="also write the report here")
    add("--chart", type=Path, metavar="FILE", help="draw the speed section as .svg or .png")
    arguments = parser.parse_args(argv)
    for given, known in ((arguments.sections, SECTIONS), (arguments.peers or [], RIVALS)):
        for name in set(given).difference(known):
            parser.error(f"{name} is not one of {', '.join(known)}")
    arguments.sections = arguments.sections or (["speed"] if arguments.quick else list(SECTIONS))
    if arguments.chart and "speed" not in arguments.sections:
        parser.error("--chart needs the speed section")
    for path in filter(None, (arguments.markdown, arguments.chart)):
        if not path.parent.is_dir():
            parser.error(f"{path.parent} is not a folder")
    return arguments


def describe_machine() -> str:
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        text = Path("/proc/cpuinfo").read_text(encoding="utf-8")
        fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", text, re.MULTILINE))
        if len(fields) == 3:
            name = "{model name} (family {cpu family}, model {model})".format_map(fields)
    target = CPUDevice().target
    return f"{name}, {target.threads} cores, {target.isa}"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parse(argv)
    wanted = arguments.peers
    if wanted is None:
        wanted = QUICK_RIVALS if arguments.quick else RIVALS
    rivals = [name for name in RIVALS if name in wanted]
    absent = [name for name in rivals if not importlib.util.find_spec(PEERS[name].library)]
    rivals = [name for name in rivals if name not in absent]
    libraries = dict.fromkeys(PEERS[name].library for name in rivals)
    versions = [f"{name} {importlib.metadata.version(name)}" for name in libraries]
    settings = [
        f"{name}={os.environ[name]}"
        for name in ("UOPC_DEVICE", "UOPC_OPT", "UOPC_THREADS", "CC", "CFLAGS", "UOPC_CFLAGS")
        if name in os.environ
    ]

    report, machine = Report(), describe_machine()
    report.write(f"{machine}.")
    report.write(", ".join([f"Python {platform.python_version()}", *versions, *settings]) + ".")
    if absent:
        report.write(f"Not installed: {', '.join(absent)}.")
    effort = QUICK if arguments.quick else FULL
    context = Context(report, rivals, effort, arguments.workloads, arguments.seed)
    for name in arguments.sections:
        SECTIONS[name](context)
    report.flush_notes()
    if arguments.markdown:
        arguments.markdown.write_text("\n".join([*report.lines, ""]), encoding="utf-8")
    if arguments.chart and context.ratios:
        draw_chart(arguments.chart, machine, context.ratios)
    return 1 if report.failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
