"""The examples that need a server: real PostgreSQL, Temporal and sshd."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import json5
import pytest

import programs
from cli.support import cli, configure, detach, parsed, worker
from harness_host.testing import say, shell
from launcher.sshd import HOME, Sshd
from launcher.support import Far
from manual.pages import Example, runs
from manual.shell import install, program
from manual.support import EXAMPLES, vendors_at
from servers import PASSWORD, Temporal

pytestmark = pytest.mark.cluster

FLEET = Example("json5", "engine:")
STORE = Example("json5", "store:", but=[FLEET])


def add_to_config(text):
    """Lay a page's config over the one that leads to the scripted model."""
    configure(json.loads(Path(os.environ["HARNESS_HOST_CONFIG"]).read_text()) | json5.loads(text))


def turns_in(postgres, url):
    return postgres.sql("SELECT id FROM harness_host.turns", url.rpartition("/")[2])


@pytest.fixture
def database(postgres_url, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", postgres_url)
    return postgres_url


@runs(config=FLEET)
def test_temporal_hands_a_turn_in_postgres_to_a_worker(config, model, postgres, database):
    # The examples name the default queue, so this server is not the shared one.
    with Temporal() as temporal:
        add_to_config(config.replace("temporal:7233", temporal.address))
        with worker():
            turn = detach("Hello")
            assert cli("turns", "attach", turn).stdout == "ok\n"
        assert json.loads(temporal.cli("workflow", "list", "--output", "json").stdout)
    assert turns_in(postgres, database) == [(turn,)]


@runs(config=STORE, lines=Example("sh", "store copy"))
def test_a_session_moves_from_sqlite_and_goes_on(config, lines, database, postgres, bash, model):
    cli("run", "--session", "s", "My name is Ada.")
    add_to_config(config)
    bash.run(lines)
    assert parsed("run", "--session", "s", "Who am I?")["thread"] == "resumed"
    assert "My name is Ada." in model.requests[-1].texts
    assert len(turns_in(postgres, database)) == 2


@runs(config=STORE, grants=Example("sql", "GRANT"))
def test_the_grants_are_enough_for_a_role(config, grants, model, postgres, database, monkeypatch):
    add_to_config(config)
    assert parsed("sessions", "list") == []
    role = f"app_{os.urandom(6).hex()}"  # Roles belong to the server, which tests share.
    postgres.sql(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
    monkeypatch.setenv("DATABASE_URL", database.replace("//postgres:", f"//{role}:"))
    assert "permission denied" in cli("sessions", "list").stderr
    postgres.sql(re.sub(r"\bapp\b", role, grants), database.rpartition("/")[2])
    with worker():
        assert cli("turns", "attach", detach("--session", "s", "Hello")).stdout == "ok\n"


@runs(lines=Example("sh", "docker compose"))
def test_the_compose_files_commands_run_a_turn(lines, database, bash, workspace):
    """No image can be built without a registry, so `docker` here runs each command as it is."""
    import yaml  # It comes with `make natives`.

    folder = EXAMPLES / "cluster"
    services = yaml.safe_load((folder / "compose.yaml").read_text())["services"]
    assert programs.ROOT / services["cli"]["build"]["dockerfile"] == folder / "Dockerfile"
    image = (folder / "Dockerfile").read_text()
    [entry] = json.loads(re.search(r"ENTRYPOINT (.*)", image)[1])
    config = programs.ROOT / re.search(r"COPY (\S+config.json5)", image)[1]
    ignored = (folder / "Dockerfile.dockerignore").read_text().split()
    assert config.relative_to(programs.ROOT).parts[0] not in ignored
    workers = [shlex.join([entry, *services[name]["command"]]) for name in ("worker-1", "worker-2")]
    program(
        Path.home() / "bin" / "docker",
        f"""
        test -f compose.yaml && : "${{POSTGRES_PASSWORD:?}}" && cd {workspace} || exit
        case "$*" in
          "compose up "*) {" & ".join(workers)} & ;;
          "compose run "*) while [ "$1" != cli ]; do shift; done; shift; exec {entry} "$@" ;;
          *) exit 2 ;;
        esac
        """,
    )
    Path("examples").symlink_to(EXAMPLES)
    with Temporal() as temporal:
        add_to_config(config.read_text().replace("temporal:7233", temporal.address))
        assert bash.run(lines).out == "ok\n"


@runs(config=Example("json5", "launcher:"), lines=Example("sh", "ssh build-box"))
def test_each_launcher_runs_its_runtime_on_the_far_side(config, lines, bash, model, home):
    """sshd is real. `docker exec` is stood in for by a process with another home."""
    with Sshd() as sshd, Far(home / "box") as box:
        ssh, *options, _ = sshd.launcher()
        install("ssh", shutil.which(ssh), *options)
        check = 'test "$1 $2 $3" = "exec -i box" && shift 3'
        program(home / "bin" / "docker", f'{check} && exec {shlex.join(box.launcher)} "$@"')
        configure(json5.loads(config) | vendors_at(model))
        model.script(shell("pwd"), say("It builds."), shell("pwd"), say("It is boxed."))
        assert bash.run(lines).out.endswith("\nIt builds.\n")
        assert f"{HOME}/project" in model.requests[-1].tool_results[0]
        flags = ["--runtime", "claude-cli", "--model", "anthropic/claude-opus-4-8"]
        assert cli("run", *flags, "--access", "full", "Where?").stdout == "It is boxed.\n"
        assert str(box.workspace) in model.requests[-1].tool_results[0]
