"""The agents of the built-in baseline objectives."""

from dualrl_agents.networks.agent import agent_for
from dualrl_plugins.objectives import bc, iql, rebrac

BC = agent_for(bc.BC)
"""Behavioural cloning."""
IQL = agent_for(iql.IQL)
"""Implicit Q-learning."""
ReBRAC = agent_for(rebrac.ReBRAC)
"""TD3 with a cloning penalty in the actor and in the critic's target."""
