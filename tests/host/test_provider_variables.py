import pytest

from harness_host import Host, errors

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
@pytest.mark.parametrize(("variable", "value"), [("BASE_URL", "127.0.0.1:1"), ("API_KEY", "sk-é")])
async def test_a_bad_variable_is_named_and_not_quoted(monkeypatch, provider, variable, value):
    monkeypatch.setenv(f"{provider.upper()}_BASE_URL", "http://127.0.0.1:1")
    monkeypatch.setenv(name := f"{provider.upper()}_{variable}", value)
    async with Host({}) as host:
        with pytest.raises(errors.ConfigError, match=name) as caught:
            await host.run("hi", model=f"{provider}/m", runtime="embedded")
    assert value not in caught.value.message
