"""What the explorer's two tabs have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from autotune.exploring.change import Change
from autotune.exploring.explorer import Explorer
from notebook_ext.rendering import nearby, render_part

Say = Callable[[str], None]
Act = Callable[[str, Callable[[Say], str]], None]
"""Runs an action while showing a message, which the action may replace, and then shows what it returns."""


def part(name: str, *values: Any) -> str:
    return render_part("explorer", name, *values)


def styled(widget: Any, name: str) -> Any:
    widget.add_class(f"nbt-{name}")
    return widget


class Pane:
    widget: Any

    def __init__(self, explorer: Explorer, act: Act) -> None:
        self._explorer, self._act = explorer, act
        self.time = widgets.Button(
            description="Time it" if explorer.times_plans else "Check it", button_style="primary"
        )
        self.keep = widgets.Button(description="Keep in config", tooltip="Check the model with it, use it and save it")
        self._on_click(self.time, "Building, checking and timing...", self._time)
        self._on_click(self.keep, "Checking the model against eager...", self._keep)
        self.buttons = widgets.HBox([self.time, self.keep])

    @property
    def change(self) -> Change:
        raise NotImplementedError

    def refresh(self) -> None:
        """Show what the explorer now knows, and enable the buttons that apply."""
        raise NotImplementedError

    def _on_click(self, button: widgets.Button, message: str, action: Callable[[Say], str]) -> None:
        """Run `action` on a click, unless the button is disabled by then, as it may be after a double click."""
        button.on_click(lambda _: None if button.disabled else self._act(message, action))

    def _time(self, say: Say) -> str:
        return f"With {(change := self.change)}: {self._explorer.attempt(change).verdict}."

    def _keep(self, say: Say) -> str:
        self._explorer.keep(change := self.change)
        report = self._explorer.report
        use = (
            "The model still runs eagerly, since this is no faster"
            if report.mode == "eager"
            else "The model now uses it"
        )
        return f"Kept {change} in {nearby(str(report.config))}. {use}."
