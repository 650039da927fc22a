"""Headless Chromium, driven over its DevTools pipe."""

import base64
import contextlib
import json
import os
import select
import shutil
import subprocess

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage --remote-debugging-pipe"
)
PATIENCE = 120  # seconds, so that a broken page fails and does not hang


class Page:
    def __init__(self, process):
        self.process, self.pending, self.events, self.calls = process, b"", [], 0
        self.session = {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Runtime", "Network", "Page", "Log"):
            self.call(f"{domain}.enable")
        screen = {"width": 1440, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **screen)

    def receive(self):
        while b"\0" not in self.pending:
            assert select.select([self.process.stdout], [], [], PATIENCE)[0], self.errors
            self.pending += (chunk := os.read(self.process.stdout.fileno(), 1 << 20))
            assert chunk, "Chromium has exited"
        message, _, self.pending = self.pending.partition(b"\0")
        return json.loads(message)

    def call(self, method, **params):
        self.calls += 1
        request = {"id": self.calls, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        self.process.stdin.flush()
        while (reply := self.receive()).get("id") != self.calls:
            self.events.append(reply)
        return reply["result"]

    def seen(self, *methods):
        return [event["params"] for event in self.events if event["method"] in methods]

    @property
    def errors(self):
        return self.seen("Runtime.exceptionThrown", "Log.entryAdded")

    def run(self, script):
        found = self.call(
            "Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True
        )
        assert "exceptionDetails" not in found, found
        return found["result"].get("value")

    def until(self, condition):
        while not self.run(f"new Promise(done => setTimeout(() => done({condition}), 20))"):
            assert not self.errors

    def open(self, path):
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        self.until(f"location.href == {json.dumps(path.as_uri())} && document.body?.dataset.view")

    def click(self, selector):
        self.run(
            f"document.querySelector({json.dumps(selector)})"
            ".dispatchEvent(new MouseEvent('click', {bubbles: true}))"
        )

    def go(self, view):
        self.click(f"nav a[href='{view}']")
        self.until(f"document.body.dataset.view == '{view}'")

    def search(self, text):
        self.run("document.querySelector('#search').select()")
        self.call("Input.insertText", text=text)

    def texts(self, selector):
        return self.run(
            f"Array.from(document.querySelectorAll({json.dumps(selector)}), e => e.textContent)"
        )

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))


@contextlib.contextmanager
def launch(profile):
    flags = [*FLAGS.split(), f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
    # It reads commands from descriptor 3, and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", CHROMIUM, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Page(process)
        finally:
            process.terminate()
