"""A real JupyterLab in Chromium, on the loopback address and with a throwaway home."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import nbformat
from playwright.sync_api import sync_playwright

ROOT = Path(__file__).parents[3]
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
PATIENCE_MS = 180_000

_PANEL = "window.jupyterapp.shell.currentWidget"
_SETTINGS = {
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/notebook-extension:tracker": {"windowingMode": "none"},
}
_SERVER_FLAGS = (
    *("--no-browser", "--allow-root", "--expose-app-in-browser", "--ip=127.0.0.1", "--ServerApp.port_retries=0"),
    *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LanguageServerManager.autodetect=False",
)
_NO_CHROME = """
.jp-cell-toolbar, .jp-Collapser { visibility: hidden }
.jp-Cell { outline: none !important; box-shadow: none !important }
"""
# Playwright itself turns off Chromium's background traffic. No name resolves either.
_BROWSER_FLAGS = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@contextlib.contextmanager
def open_lab(home, scale=1):
    (home / "notebooks").mkdir()
    for plugin, values in _SETTINGS.items():
        path = home / "settings" / f"{plugin.replace(':', '/')}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    folders = (
        "JUPYTER_CONFIG_DIR",
        "JUPYTER_DATA_DIR",
        "JUPYTER_RUNTIME_DIR",
        "JUPYTERLAB_WORKSPACES_DIR",
        "IPYTHONDIR",
    )
    environment = os.environ | {name: str(home / name.lower()) for name in folders}
    environment |= {"JUPYTERLAB_SETTINGS_DIR": str(home / "settings"), "JUPYTER_TOKEN": secrets.token_hex(16)}
    environment |= {
        "PYTHONPATH": str(ROOT),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    }
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "jupyterlab", *_SERVER_FLAGS, f"--port={port}", str(home / "notebooks")]
    with (home / "server.log").open("w") as log, contextlib.ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        stack.callback(server.terminate)  # It shuts its kernels down.
        browser = stack.enter_context(sync_playwright()).chromium.launch(executable_path=CHROMIUM, args=_BROWSER_FLAGS)
        stack.callback(browser.close)
        page = browser.new_page(viewport={"width": 1060, "height": 2000}, device_scale_factor=scale)
        _wait_for(server, port, home / "server.log")
        yield Lab(page, f"http://127.0.0.1:{port}", home / "notebooks", environment)


def _wait_for(server, port, log):
    deadline = time.monotonic() + PATIENCE_MS / 1e3
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.2)
    raise RuntimeError(f"JupyterLab did not start:\n{log.read_text()}")


class Lab:
    def __init__(self, page, address, notebooks, environment):
        self.page, self.notebooks, self._environment = page, notebooks, environment
        self.dialogs, self.outside_requests = [], []
        page.set_default_timeout(PATIENCE_MS)
        page.on("dialog", lambda dialog: (self.dialogs.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: self._note(request.url, address))
        page.goto(f"{address}/lab?token={environment['JUPYTER_TOKEN']}")
        page.wait_for_function("window.jupyterapp?.restored.then(() => true)")
        page.wait_for_selector("#jupyterlab-splash", state="detached")
        page.evaluate("window.jupyterapp.shell.collapseLeft()")

    def reload(self):
        self.page.reload()
        self.page.wait_for_function("window.jupyterapp?.restored.then(() => true)")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def _note(self, url, address):
        if not url.startswith((address, "data:", "blob:")):
            self.outside_requests.append(url)

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, values]) => { await jupyterapp.commands.execute(name, values) }", [name, arguments]
        )

    def create(self, name):
        """An empty notebook with a kernel."""
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        nbformat.write(nbformat.v4.new_notebook(metadata={"kernelspec": kernel}), self.notebooks / name)
        self.command("docmanager:open", path=name)
        self.page.wait_for_function(f"{_PANEL}?.sessionContext?.session?.kernel?.status === 'idle'")

    def open(self, name):
        """With no kernel, unless it is open already."""
        self.command("docmanager:open", path=name, kernelPreference={"shouldStart": False, "canStart": False})
        self.page.wait_for_function(f"name => {_PANEL}?.context?.path === name && {_PANEL}.isRevealed", arg=name)

    def trust(self, name):
        command = [sys.executable, "-c", "from nbformat.sign import TrustNotebookApp as App; App.launch_instance()"]
        subprocess.run([*command, self.notebooks / name], env=self._environment, check=True, capture_output=True)

    def start(self, source):
        """Add a cell and begin to run it. Gives its number."""
        script = f"""source => {{
            const notebook = {_PANEL}.content, index = notebook.widgets.length;
            notebook.model.sharedModel.insertCell(index, {{cell_type: 'code', source, metadata: {{trusted: true}}}});
            notebook.activeCellIndex = index;
            window.finished = false;
            jupyterapp.commands.execute('notebook:run-cell').finally(() => window.finished = true);
            return index;
        }}"""
        return self.page.evaluate(script, source.strip())

    def wait(self):
        self.page.wait_for_function("window.finished", polling=100)

    def run(self, source):
        index = self.start(source)
        self.wait()
        return index

    def cell(self, index):
        panel = self.page.evaluate(f"{_PANEL}.id")
        return self.page.locator(f"[id='{panel}'] .jp-Cell").nth(index)

    def output(self, index):
        return self.cell(index).locator(".jp-Cell-outputArea")

    def set_theme(self, name):
        if self.page.evaluate("document.body.dataset.jpThemeName") != f"JupyterLab {name}":
            self.command("apputils:change-theme", theme=f"JupyterLab {name}")
            self.page.wait_for_selector(f"body[data-jp-theme-name='JupyterLab {name}']", state="attached")
            self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def screenshot(self, index, path):
        self.cell(index).screenshot(path=path, style=_NO_CHROME)
