"""f-divergences, and the plugin that registers the built-in ones."""

from dualrl_plugins.core.hookspecs import Factories, hookimpl


@hookimpl
def dualrl_divergences() -> Factories:
    from dualrl_plugins.divergences.builtin import KL, Chi2, Hellinger, JensenShannon, SoftChi2

    return {
        "chi2": Chi2,
        "soft_chi2": SoftChi2,
        "kl": KL,
        "reverse_kl": KL,
        "hellinger": Hellinger,
        "js": JensenShannon,
    }
