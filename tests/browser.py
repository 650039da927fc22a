"""Headless Chromium over its DevTools pipe, and headless Firefox over Marionette, as one `Page`.

Keys and the pointer are the browser's own input, so they select, copy and focus as a user's do.
"""

import base64
import contextlib
import json
import os
import select
import shutil
import socket
import subprocess
import time

PATIENCE = 120  # seconds, so that a broken page fails and does not hang
WIDTH, HEIGHT = 1280, 800
# Each key's code in Chromium, and its character in WebDriver.
KEYS = {
    "Tab": (9, "\ue004"),
    "Enter": (13, "\ue007"),
    "Control": (17, "\ue009"),
    "Escape": (27, "\ue00c"),
    "ArrowLeft": (37, "\ue012"),
    "ArrowUp": (38, "\ue013"),
    "ArrowRight": (39, "\ue014"),
    "ArrowDown": (40, "\ue015"),
}
# The page's policy allows no request, so any would be a violation.
WATCH = """<script>
window.problems = [];
for (const type of ["error", "unhandledrejection", "securitypolicyviolation"])
  addEventListener(type, (e) => problems.push(`${type}: ${e.message ?? e.reason ?? e.blockedURI}`));
</script>"""


class Page:
    """A subclass has `evaluate`, `navigate`, `keys`, `drag` and `capture`."""

    def run(self, expression):
        """Its value once it is settled, if it is a promise."""
        return self.evaluate(f"Promise.resolve(eval({json.dumps(expression)}))")

    @property
    def errors(self):
        return self.run("window.problems ?? []")

    def until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not self.run(f"new Promise(done => setTimeout(() => done({condition}), 10))"):
            assert not self.errors and time.monotonic() < deadline, condition

    def settle(self):
        self.until("document.body?.dataset.shown === location.hash")

    def open(self, path, address=""):
        self.navigate("about:blank")
        self.navigate(path.as_uri() + address)
        self.until("location.protocol == 'file:' && document.readyState == 'complete'")
        self.settle()

    def of(self, selector, rest=""):
        return self.run(f"document.querySelector({json.dumps(selector)}){rest}")

    def texts(self, selector):
        return self.run(
            f"Array.from(document.querySelectorAll({json.dumps(selector)}), e => e.textContent)"
        )

    def middle(self, selector):
        self.of(selector, ".scrollIntoView({block: 'center', inline: 'nearest'})")
        box = self.of(selector, ".getBoundingClientRect().toJSON()")
        return round(box["x"] + min(box["width"] / 2, 60)), round(box["y"] + box["height"] / 2)

    def click(self, selector):
        self.drag(at := self.middle(selector), at)
        self.settle()

    def press_button(self, title):
        self.run(
            "document.querySelector('#wanted')?.removeAttribute('id');"
            "[...document.querySelectorAll('button')]"
            f".findLast(b => b.textContent == {json.dumps(title)}).id = 'wanted'"
        )
        self.click("#wanted")

    def go(self, view):
        self.click(f"nav a[href='{view}']")

    def back(self):
        self.run(
            "new Promise(done => { addEventListener('popstate', () => done()); history.back() })"
        )
        self.settle()

    def press(self, *keys, control=False):
        self.keys(keys, control)
        self.settle()

    def search(self, text):
        """Only the last key is typed, since each key draws the view again."""
        self.of("#search", ".focus()")
        self.of("#search", f".value = {json.dumps(text[:-1])}")
        self.press(text[-1])

    def clipboard(self):
        self.run("document.body.append(document.createElement('textarea'))")
        self.of("textarea", ".focus()")
        self.press("v", control=True)
        self.until("document.querySelector('textarea').value")
        text = self.of("textarea", ".value")
        self.of("textarea", ".remove()")
        return text

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.capture()))


class Chromium(Page):
    PROGRAM = shutil.which("chromium") or shutil.which("chromium-browser")
    FLAGS = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --disable-dev-shm-usage --remote-debugging-pipe"
    )

    @classmethod
    def command(cls, profile):
        flags = [*cls.FLAGS.split(), f"--user-data-dir={profile}"]
        flags += ["--no-sandbox"] * (os.geteuid() == 0)
        # It reads commands from descriptor 3, and answers on 4.
        return ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null', "sh", cls.PROGRAM, *flags]

    def __init__(self, process, profile, closing):
        self.process, self.pending, self.calls, self.session = process, b"", 0, {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        screen = {"width": WIDTH, "height": HEIGHT, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **screen)
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)

    def receive(self):
        while b"\0" not in self.pending:
            assert select.select([self.process.stdout], [], [], PATIENCE)[0]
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
            pass
        assert "result" in reply, reply
        return reply["result"]

    def evaluate(self, promise):
        found = self.call(
            "Runtime.evaluate", expression=promise, awaitPromise=True, returnByValue=True
        )
        assert "exceptionDetails" not in found, found
        return found["result"].get("value")

    def navigate(self, url):
        self.call("Page.navigate", url=url)

    def keys(self, keys, control):
        for key in keys:
            code = KEYS[key][0] if key in KEYS else ord(key.upper()) * key.isalnum()
            event = {"key": key, "windowsVirtualKeyCode": code, "modifiers": 2 * control}
            text = "" if control else {"Enter": "\r"}.get(key, key * (key not in KEYS))
            self.call("Input.dispatchKeyEvent", type="keyDown", text=text, **event)
            self.call("Input.dispatchKeyEvent", type="keyUp", **event)

    def drag(self, start, end):
        for kind, (x, y) in (("Pressed", start), ("Moved", end), ("Released", end)):
            event = {"type": f"mouse{kind}", "x": x, "y": y, "button": "left", "clickCount": 1}
            self.call("Input.dispatchMouseEvent", **event)

    def capture(self):
        return self.call("Page.captureScreenshot")["data"]


class Firefox(Page):
    PROGRAM = shutil.which("firefox-esr") or shutil.which("firefox")
    # It picks a free port, which it writes to the profile, and reaches no other machine.
    PREFERENCES = (
        ("marionette.port", 0),
        ("network.dns.disabled", True),
        ("network.proxy.type", 0),
        ("network.captive-portal-service.enabled", False),
        ("network.connectivity-service.enabled", False),
    )

    @classmethod
    def command(cls, profile):
        lines = (f'user_pref("{name}", {json.dumps(value)});\n' for name, value in cls.PREFERENCES)
        (profile / "user.js").write_text("".join(lines))
        flags = ["--headless", "--marionette", "--no-remote", "--profile", profile]
        return ["sh", "-c", 'exec "$@" >/dev/null', "sh", cls.PROGRAM, *flags]

    def __init__(self, process, profile, closing):
        port, deadline = profile / "MarionetteActivePort", time.monotonic() + PATIENCE
        while not (port.exists() and port.read_text()):
            assert process.poll() is None and time.monotonic() < deadline, "Firefox did not start"
            time.sleep(0.05)
        link = socket.create_connection(("127.0.0.1", int(port.read_text())), PATIENCE)
        self.stream = closing.enter_context(closing.enter_context(link).makefile("rwb"))
        self.receive()
        self.call("NewSession")
        self.call("SetWindowRect", width=WIDTH, height=HEIGHT)
        self.call("SetWindowRect", width=WIDTH, height=2 * HEIGHT - self.run("innerHeight"))

    def receive(self):
        length = b""
        while (byte := self.stream.read(1)) != b":":
            assert byte, "Firefox has exited"
            length += byte
        return json.loads(self.stream.read(int(length)))

    def call(self, command, **params):
        request = json.dumps([0, 0, f"WebDriver:{command}", params]).encode()
        self.stream.write(b"%d:%b" % (len(request), request))
        self.stream.flush()
        *_, error, result = self.receive()
        assert error is None, error
        return result

    def evaluate(self, promise):
        return self.call("ExecuteScript", script=f"return {promise}", args=[])["value"]

    def navigate(self, url):
        self.call("Navigate", url=url)

    def keys(self, keys, control):
        values = (KEYS[key][1] if key in KEYS else key for key in keys)
        actions = [{"type": kind, "value": v} for v in values for kind in ("keyDown", "keyUp")]
        if control:
            held = {"value": KEYS["Control"][1]}
            actions = [{"type": "keyDown", **held}, *actions, {"type": "keyUp", **held}]
        self.call("PerformActions", actions=[{"type": "key", "id": "keys", "actions": actions}])

    def drag(self, start, end):
        first, last = ({"type": "pointerMove", "x": x, "y": y} for x, y in (start, end))
        down, up = ({"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp"))
        actions = [first, down, last, up]
        self.call(
            "PerformActions", actions=[{"type": "pointer", "id": "mouse", "actions": actions}]
        )

    def capture(self):
        return self.call("TakeScreenshot", full=False, hash=False)["value"]


BROWSERS = {"chromium": Chromium, "firefox": Firefox}


@contextlib.contextmanager
def launch(name, profile):
    kind, pipe = BROWSERS[name], subprocess.PIPE
    with contextlib.ExitStack() as closing:
        process = subprocess.Popen(
            kind.command(profile),
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"HOME": str(profile)},
        )
        closing.enter_context(process)
        closing.callback(process.terminate)
        yield kind(process, profile, closing)


def watched_copy(page, to):
    """A copy of a page, with no file beside it, that notes its errors and requests."""
    to.write_text(page.read_text("utf-8").replace("<title>", f"{WATCH}<title>", 1), "utf-8")
    return to
