from .base import Agent as Agent
from .dual.agents import DualQ as DualQ
from .dual.agents import DualV as DualV
from .dual.imitation import ILQ as ILQ
from .hucrl import HUCRL as HUCRL
from .model_based import CDPO as CDPO
from .model_based import PSRL as PSRL
from .options import Options as Options
