"""A build process: reads one request a line, and answers each in one line."""

import json
import os
import sys
from typing import Any


def answer(request: dict[str, Any]) -> dict[str, Any]:
    from compiler.build.triton_private import compile_request, packed, prebuild_launcher

    try:
        kernel = compile_request(request)
    except Exception as error:
        # Triton's messages open with the source, and end with the cause.
        lines = str(error).strip().splitlines() or [""]
        return {"error": f"{type(error).__name__}: {lines[-1].strip()}"}
    prebuild_launcher(kernel)
    return packed(kernel)


def main() -> None:
    os.environ.setdefault("TRITON_DISABLE_LINE_INFO", "1")  # No file holds the lines that it would point at.
    if hasattr(os, "nice"):
        os.nice(5)  # Builds fill every core, and must not hold up whatever times or checks their results.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever Triton prints must not pass for an answer.
    for line in sys.stdin:
        print(json.dumps(answer(json.loads(line))), file=answers, flush=True)
