"""A real sshd on loopback. Its user and the path of its home exist only in its namespaces."""

import shlex

import psutil

from launcher.support import FAR_PATH, name_of
from servers import Server

HOME = "/srv/builder"

_ENTER = """
mount -t tmpfs none /run && mkdir /run/sshd
mount -t tmpfs none /srv && mkdir {home} && mount --bind {folder}/home {home}
mount --bind {folder}/passwd /etc/passwd
exec /usr/sbin/sshd -D -e -f {folder}/sshd_config
"""
_PASSWD = f"builder:*:0:0::{HOME}:/bin/sh\nsshd:*:102:65534::/run/sshd:/usr/sbin/nologin\n"
_SERVER = """
ListenAddress 127.0.0.1:{port}
HostKey {folder}/host_key
AuthorizedKeysFile {folder}/key.pub
PidFile none
StrictModes no
PermitRootLogin yes
PasswordAuthentication yes
SetEnv PATH={path}
"""
_CLIENT = """
Host build-box
    HostName 127.0.0.1
    Port {port}
    User builder
    IdentityFile {folder}/key
    IdentitiesOnly yes
    GlobalKnownHostsFile none
    UserKnownHostsFile {folder}/known_hosts
"""


class Sshd(Server):
    """`launcher()` reaches it. `workspace` is how a test looks into its `~/project`."""

    stop_signal = 9

    def launcher(self, *options):
        return ["ssh", "-F", str(self.folder / "ssh_config"), *options, "build-box"]

    @property
    def workspace(self):
        return self.folder / "home" / "project"

    def processes(self):
        """Those of its sessions, without its own."""
        found = psutil.Process(self.process.pid).children(recursive=True)
        return [each for each in found if name_of(each) != "sshd"]

    def prepare(self):
        self.workspace.mkdir(parents=True)
        for name in ("host_key", "key"):
            self._run("ssh-keygen", "-t", "ed25519", "-N", "", "-f", self.folder / name, check=True)
        values = {"folder": self.folder, "port": self.port, "path": FAR_PATH}
        host_key = (self.folder / "host_key.pub").read_text()
        for name, text in {
            "passwd": _PASSWD,
            "sshd_config": _SERVER.format(**values),
            "ssh_config": _CLIENT.format(**values),
            "known_hosts": f"[127.0.0.1]:{self.port} {host_key}",
        }.items():
            (self.folder / name).write_text(text)

    def command(self):
        script = _ENTER.format(home=HOME, folder=shlex.quote(str(self.folder)))
        apart = ["unshare", "--mount", "--pid", "--mount-proc", "--kill-child"]
        return [*apart, "sh", "-ec", script]
