"""``python -m tests.lessons.play NAME...``: use some pages as a reader uses their notebooks.

Each cell runs twice, and each exercise's stub, mistakes and solution go through its check.
"""

import argparse
import sys
import textwrap

from tests.lessons import runners, steps
from tests.lessons.shape import shape_problems


def value_set(text):
    batch_size, workers, factor = text.split(",") if text.count(",") == 2 else [*text.split(","), 1]
    return int(batch_size), int(workers), float(factor)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", help="parts of the pages' names")
    parser.add_argument("--method", default=runners.PORTABLE, choices=runners.METHODS)
    parser.add_argument("--show", action="store_true", help="print what each cell printed")
    parser.add_argument(
        "--values",
        nargs="*",
        type=value_set,
        metavar="BATCH_SIZE,WORKERS[,FACTOR]",
        help="run again with these values, or with those of the tests if none follows. FACTOR "
        "multiplies the sizes of the datasets",
    )
    options = parser.parse_args()
    values = [] if options.values is None else options.values or steps.OTHER_VALUES

    failed = False
    for lesson in runners.select(" ".join(options.names)):
        print(f"=== {runners.name_of(lesson)}", flush=True)
        problems, done = runners.play(lesson, options.method, values)
        for step, result in done:
            if step.verdicts and not step.label.endswith("again"):
                text = result["stdout"] if options.show else steps.feedback_in(result)
            else:
                text = result["stdout"] if options.show and step.first_run else ""
            if text:
                print(f"{step.label}:\n{textwrap.indent(text.rstrip(), '    ')}")
        problems += shape_problems(lesson)
        seconds = sum(result["seconds"] for _, result in done)
        print(*problems, f"{'FAILED' if problems else 'Passed'} in {seconds:.0f} s.", sep="\n\n")
        failed = failed or bool(problems)
    return failed


if __name__ == "__main__":
    sys.exit(main())
