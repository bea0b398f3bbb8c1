"""The agents of the built-in baseline objectives."""

from dualrl_agents.networks.agent import agent_for
from dualrl_plugins.objectives import bc, iql, rebrac

BC, IQL, ReBRAC = agent_for(bc.BC), agent_for(iql.IQL), agent_for(rebrac.ReBRAC)
