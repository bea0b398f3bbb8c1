import gymnasium
import pytest

from dualrl_plugins import Divergence, Planner, available, get, hookimpl, register, register_envs
from dualrl_plugins.core import registry

GOOD = """
@hookimpl
def dualrl_divergences():
    return {"%s": dict}
"""
FAULTS = {
    "broken-import": ("import a_module_that_is_missing", "a_module_that_is_missing"),
    "exits-on-import": ("raise SystemExit('no licence')", "no licence"),
    "misspelt-hook": ("@hookimpl\ndef dualrl_divergence(): return {}", "dualrl_divergence"),
    "raising-hook": ("@hookimpl\ndef dualrl_divergences(): raise KeyError('oops')", "oops"),
    "wrong-answer": ("@hookimpl\ndef dualrl_divergences(): return [dict]", "must return a mapping"),
    "wrong-arguments": ("@hookimpl\ndef dualrl_divergences(extra): return {}", "extra"),
}


def test_built_in_parts_come_through_entry_points():
    assert {"dual-v", "dual-q", "il-q", "cdpo", "psrl"} <= set(available("agent"))
    assert issubclass(get("divergence", "chi2"), Divergence)
    assert registry.host().find("logger", "wandb").plugin.distribution == "dualrl-plugins"


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_plugin_is_reported_and_stops_no_other(install_plugin, dualrl, name):
    source, cause = FAULTS[name]
    install_plugin(name, source)
    install_plugin("sound-plugin", GOOD % "mine")
    with pytest.warns(registry.PluginWarning, match=name):
        assert {"mine", "chi2"} <= set(available("divergence"))
    with pytest.raises(LookupError, match=f"(?s)Known: .*chi2.*{name}.*{cause}"):
        get("divergence", "theirs")
    listing = dualrl("plugins")
    assert listing.code == 0
    assert any(
        line.startswith("Failed") and name in line and cause in line for line in listing.out.split("\n")
    )
    assert ["divergence", "mine", "sound-plugin", "main"] in map(str.split, listing.out.splitlines())


def test_a_clash_names_both_claimants_and_spoils_only_that_name(install_plugin, dualrl):
    install_plugin("first-rival", GOOD % "shared")
    install_plugin("second-rival", GOOD % "shared")
    with pytest.raises(LookupError) as error:
        get("divergence", "shared")
    assert "first-rival" in str(error.value) and "second-rival" in str(error.value)
    assert get("divergence", "kl")
    assert "Clash: several plugins claim the divergence 'shared'" in dualrl("plugins").out


def test_a_plugin_cannot_silently_replace_a_built_in(install_plugin):
    install_plugin("usurper", GOOD % "chi2", entry_point="divergences")
    with pytest.raises(LookupError, match="usurper"):
        get("divergence", "chi2")


def test_envs_are_registered_once_and_listed_with_their_distribution(install_plugin, dualrl, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Visitor-v0", None)  # so that it is removed afterwards
    del gymnasium.registry["Visitor-v0"]
    install_plugin(
        "env-pack",
        """
        import gymnasium
        @hookimpl
        def dualrl_envs():
            gymnasium.register("Visitor-v0", "gymnasium.envs.toy_text:FrozenLakeEnv")
        """,
    )
    register_envs()
    register_envs()
    assert gymnasium.make("Visitor-v0").observation_space.n == 16
    rows = [line.split()[:3] for line in dualrl("plugins").out.splitlines()]
    assert ["env", "Visitor-v0", "env-pack"] in rows and ["env", "dualrl/NChain-v0", "dualrl-plugins"] in rows
    assert not any(row[1] == "CartPole-v1" for row in rows)


def test_a_plugin_can_be_registered_from_python(install_plugin):
    class Hooks:
        @hookimpl
        def dualrl_models(self):
            return {"local": dict}

    assert "local" not in available("model")
    register(Hooks())
    assert get("model", "local") is dict


def test_wrong_kinds_list_the_right_ones():
    with pytest.raises(LookupError, match="The kinds are: divergence"):
        get("agents", "dual-v")
    with pytest.raises(ValueError, match=r"not a Planner.*policy_iteration"):
        registry.resolve("solver", "exact", Planner)
