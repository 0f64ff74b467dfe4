"""A build process: reads one request a line, leaves the binary in Triton's cache and answers in one line."""

import json
import os
import sys
from typing import Any


def answer(request: dict[str, Any]) -> dict[str, Any]:
    from compiler.build.triton_private import compile_request, prebuild_launcher

    try:
        binary = compile_request(request)
    except Exception as error:
        # Triton's messages open with the source, and end with the cause.
        lines = str(error).strip().splitlines() or [""]
        return {"error": f"{type(error).__name__}: {lines[-1].strip()}"}
    prebuild_launcher(binary)
    return {"shared": binary.metadata.shared}


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever Triton prints must not pass for an answer.
    for line in sys.stdin:
        print(json.dumps(answer(json.loads(line))), file=answers, flush=True)
