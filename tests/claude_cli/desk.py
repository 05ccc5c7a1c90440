"""A user's desk for the real CLI: their variables, settings and login, and their server."""

import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import programs
from harness_host import Host

MODEL = "claude-sonnet-4-5"
_CREDENTIALS = ("authorization", "x-api-key", "x-team")


class Gateway(ThreadingHTTPServer):
    """Passes the requests of any cloud's API to a scripted model, and keeps their credentials.

    It is also the CLI's proxy for every other host, and lets nothing through.
    """

    def __init__(self, model, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.model, self.seen, self.tunnels = model, [], []
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.server.tunnels.append(self.path)
        self.send_error(403)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        # Bedrock streams in a binary format. When refused, the CLI asks for the answer whole.
        if self.path.endswith("-stream") or not body.get("tools"):
            self.send_error(404)
            return
        sent = {name: self.headers[name] for name in _CREDENTIALS if name in self.headers}
        self.server.seen.append((self.path, sent))
        data = json.dumps({"model": MODEL, **body}).encode()
        try:
            reply = build_opener(ProxyHandler({})).open(
                Request(f"{self.server.model.url}/v1/messages", data)
            )
        except HTTPError as error:
            reply = error
        with reply:
            self.send_response(reply.status)
            self.send_header("content-type", reply.headers["content-type"])
            self.end_headers()
            self.wfile.write(reply.read())

    def log_message(self, *_):
        pass


class Desk:
    def __init__(self, gateway, workspace, monkeypatch):
        self.gateway, self.model, self.workspace = gateway, gateway.model, workspace
        self._monkeypatch = monkeypatch
        self.home = workspace.parent / ".claude"
        self.state_file = workspace.parent / ".claude.json"
        self.env = {}
        self.export(
            ANTHROPIC_BASE_URL=gateway.url,
            HTTPS_PROXY=gateway.url,
            NO_PROXY="127.0.0.1",
            AWS_EC2_METADATA_DISABLED="true",
            METADATA_SERVER_DETECTION="none",
        )

    def export(self, **variables):
        """A value of None unsets its variable. `URL` stands for the gateway's."""
        for name, value in variables.items():
            if value is None:
                self._monkeypatch.delenv(name, raising=False)
                self.env.pop(name, None)
            else:
                self.env[name] = self.gateway.url if value == "URL" else str(value)
                self._monkeypatch.setenv(name, self.env[name])

    def configure(self, **settings):
        self.home.mkdir(exist_ok=True)
        text = json.dumps(settings).replace('"URL"', f'"{self.gateway.url}"')
        (self.home / "settings.json").write_text(text)

    def log_in(self, name):
        self.home.mkdir(exist_ok=True)
        tokens = {
            "accessToken": f"sk-ant-oat01-{name}",
            "expiresAt": 4e12,
            "scopes": ["user:inference"],
            "subscriptionType": "max",
        }
        (self.home / ".credentials.json").write_text(json.dumps({"claudeAiOauth": tokens}))
        account = {"accountUuid": name, "emailAddress": f"{name}@example.test"}
        self.state_file.write_text(json.dumps({"oauthAccount": account}))

    def log_out(self):
        (self.home / ".credentials.json").unlink()
        self.state_file.write_text("{}")

    def server_for_logins(self):
        """Move the gateway's URL to the harness's settings, which this returns."""
        self.export(ANTHROPIC_BASE_URL=None)
        return {"env": {"ANTHROPIC_BASE_URL": self.gateway.url}}

    def config(self, harness=None, **provider):
        provider = {"agentRuntime": {"id": "claude-cli"}, **provider}
        return {
            "agents": {"defaults": {"model": f"anthropic/{MODEL}"}},
            "models": {"providers": {"anthropic": provider}},
            "harnesses": {"claude-cli": {"command": programs.claude(), **(harness or {})}},
            "plugins": {"deny": ["codex"]},
        }

    def host(self, config=None, **options):
        return Host(config or self.config(), workspace=self.workspace, **options)

    def run_alone(self):
        """Run a turn on the CLI as the user would, without the host."""
        env = {"HOME": str(self.workspace.parent), "PATH": programs.PATH, **self.env}
        subprocess.run(
            [*programs.claude(), "--print", f"--model={MODEL}", "--permission-mode=default", "go"],
            env=env | {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"},
            cwd=self.workspace,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
        )

    @property
    def sent(self):
        """The credentials of the last request."""
        return self.gateway.seen[-1][1]
