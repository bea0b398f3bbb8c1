from .base import Agent as Agent
from .dual.agents import DualQ as DualQ
from .dual.agents import DualV as DualV
from .dual.imitation import ILQ as ILQ
from .model_based.cdpo import CDPO as CDPO
from .model_based.hucrl import HUCRL as HUCRL
from .model_based.psrl import PSRL as PSRL
from .options import Options as Options
