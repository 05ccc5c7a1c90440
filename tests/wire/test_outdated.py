import shutil
import sys

import pytest

from harness_host import Host
from wire.support import HERE, config, wait_gone


@pytest.mark.anyio
async def test_a_harness_whose_script_changed_is_replaced_with_its_new_contract(home):
    script = shutil.copy(HERE / "puppet.py", home / "harness.py")
    async with Host(config([sys.executable, "-S", str(script), "{}", str(home / "log")])) as host:
        before = (await host.run("answer(os.getpid())", access="full")).text
        claim = '"contract": {"access": ["read-only"]}, **hello'
        script.write_text(script.read_text().replace("**hello", claim))
        assert (await host.run("answer(os.getpid())", access="read-only")).text != before
        await wait_gone(int(before))
