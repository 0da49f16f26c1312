"""Let go of what a caught error keeps alive."""

import traceback


def release_frames(error: BaseException) -> None:
    """Clear the variables in the tracebacks of ``error`` and of the errors that led to it.

    They would keep a failed loop's workers alive until the next garbage collection, which would
    then wait five seconds for each.
    """
    link: BaseException | None = error
    while link is not None:
        traceback.clear_frames(link.__traceback__)
        link.__traceback__ = None  # From Python 3.12, a cleared frame still keeps its closure.
        link = link.__context__
