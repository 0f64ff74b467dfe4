"""Puts Dynamo's graph breaks into plain words, each with the user's line and a cure."""

from __future__ import annotations

import re

from compiler.capture.places import users_line
from compiler.engine.settings import Fallback
from compiler.frontend.dynamo.trace import OWN_BREAK, GraphBreak

_MOVE = "Move it out of the compiled code."
_ON_DEVICE = "Keep the value in a tensor, or read it after the call."
_LONGEST = 240

# What the start of Dynamo's message must hold, and then the break's name and its reason, which may use the groups.
_WORDS = {
    r"^generic_jump|^Data-dependent (?:branching|assertion|jump)": (
        "Data-dependent branching",
        "Which branch runs depends on a tensor's values. Use torch.where, or test it outside the compiled code.",
    ),
    r"^Dynamic shape operator": (
        "Data-dependent size",
        "A size depends on a tensor's values. Keep the size fixed, with a mask and torch.where.",
    ),
    r"^[^\n]*Tensor\.(item|tolist)\(\)": ("Tensor.{0}()", "Python reads a tensor's values. " + _ON_DEVICE),
    r"^Data dependent operator.*?`aten\.(\w+)": ("torch.{0}", "Python reads a tensor's values. " + _ON_DEVICE),
    r"^[^\n]*(?:Tensor\.backward|autograd\.grad|backward\(\))": (
        "backward()",
        "Autograd runs this pass. Compile a step that calls loss.backward() once, with no arguments, in train mode.",
    ),
    r"builtin operator `print`": ("print", "It prints. Print after the call."),
    r"^logging\.Logger": ("Logging", "It logs a value that changes. Log it after the call, or turn that level off."),
    r"^Attempted to wrap RNN": ("Recurrent layer", "cuDNN runs it, between two graphs. That costs little."),
    r"Variable\(Generator\)|GeneratorVariable": (
        "torch.Generator",
        "It draws from a generator of its own. Draw the numbers beforehand, and pass them in.",
    ),
    r"^Skip (?:calling|inlining) `torch\.compiler\.disable|graph_break\(\)": (
        "Left to Python",
        "The code asks not to be compiled here. Remove torch.compiler.disable or graph_break() to change that.",
    ),
    r"method `__setattr__` of class `(\w+)`": (
        "Attribute of a {0}",
        "It is set. Return the value, or use a class of your own.",
    ),
    r"method `__enter__` of class `(\w+)`|enter a `(\w+)` context": (
        "with {0}",
        "The tracer cannot enter it. " + _MOVE,
    ),
    r"trace method `(\w+)` of class `(\w+)`": ("{1}.{0}", "The tracer cannot follow this method. " + _MOVE),
    r"the builtin `(?:<unknown module>\.)?([\w.]+?)\.?`|builtin operator `(\w+)`|function `([\w.]+)` should not": (
        "{0}",
        "The tracer cannot follow this call. " + _MOVE,
    ),
}


def as_fallback(found: GraphBreak, definition: str) -> Fallback:
    """`definition` is where to point if none of the stack is the user's."""
    what, reason = _in_words(found)
    return Fallback("graph_break", what[:80], users_line(found.stack) or definition, reason)


def _in_words(found: GraphBreak) -> tuple[str, str]:
    message = found.message.strip()
    headline, _, rest = message.partition("\n")
    explanation = re.search(r"Explanation: (.*)", rest)
    reason = explanation[1].strip() if explanation else headline
    if found.is_crash:
        return "Tracing failed", f"This function runs eagerly, as torch's tracer failed on it: {reason[:_LONGEST]}"
    if headline.startswith(OWN_BREAK):
        return headline.removeprefix(OWN_BREAK), reason
    for pattern, (what, words) in _WORDS.items():
        if match := re.search(pattern, message.partition("For more details")[0], re.DOTALL):
            return what.format(*filter(None, match.groups())), words
    reason = re.sub(r"\bDynamo\b", "The tracer", reason[:_LONGEST]).rstrip(".")
    return headline.replace("step_unsupported", "Python code"), f"{reason}. {_MOVE}"
