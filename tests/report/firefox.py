"""A minimal WebDriver BiDi client for the system's Firefox, which Playwright cannot drive."""

import itertools
import json
import subprocess
from contextlib import contextmanager

from tests.runtime.loopback import wait_until


class Firefox:
    def __init__(self, connection):
        self._connection, self._ids = connection, itertools.count()
        self._send("session.new", capabilities={})
        self._context = self._send("browsingContext.create", type="tab")["context"]

    def _send(self, method, **params):
        command_id = next(self._ids)
        self._connection.send(json.dumps({"id": command_id, "method": method, "params": params}))
        while (reply := json.loads(self._connection.recv(120))).get("id") != command_id:
            pass
        assert reply["type"] == "success", reply
        return reply["result"]

    def open_url(self, url):
        self._send("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def reload_page(self):
        self._send("browsingContext.reload", context=self._context, wait="complete")

    def evaluate_script(self, expression):
        """Return the primitive value of `expression`, evaluated as if after a user's gesture."""
        target = {"context": self._context}
        reply = self._send(
            "script.evaluate", expression=expression, target=target, awaitPromise=True, userActivation=True
        )
        assert reply["type"] == "success", reply
        return reply["result"].get("value")


@contextmanager
def start_firefox(executable, profile_directory, download_directory):
    """Yield a headless Firefox that saves downloads in `download_directory` and uses no network but loopback."""
    from websockets.sync.client import connect

    preferences = {
        "browser.download.folderList": 2,
        "browser.download.dir": str(download_directory),
        "browser.download.alwaysOpenPanel": False,
        "network.dns.disabled": True,
        "network.proxy.type": 0,
    }
    profile_directory.mkdir()
    lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});" for name, value in preferences.items())
    (profile_directory / "user.js").write_text("\n".join(lines))
    command = [executable, "--headless", "--no-remote", "--profile", profile_directory, "--remote-debugging-port=0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            server_path = profile_directory / "WebDriverBiDiServer.json"
            wait_until(lambda: server_path.exists() and server_path.read_text().rstrip().endswith("}"), 120)
            port = json.loads(server_path.read_text())["ws_port"]
            with connect(f"ws://127.0.0.1:{port}/session", proxy=None, ping_interval=None) as connection:
                yield Firefox(connection)
        finally:
            process.terminate()
