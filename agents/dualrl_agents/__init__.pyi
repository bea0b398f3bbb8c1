from .base import Agent as Agent
from .dual import ILQ as ILQ
from .dual import DualQ as DualQ
from .dual import DualV as DualV
from .model_based import CDPO as CDPO
from .model_based import PSRL as PSRL
