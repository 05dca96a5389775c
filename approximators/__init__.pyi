from .base import Approximator as Approximator
from .base import Design as Design
from .base import Size as Size
from .conformance import conformance_checks as conformance_checks
from .forest import RandomForest as RandomForest
from .gp import GaussianProcess as GaussianProcess
from .linear import HierarchicalLinear as HierarchicalLinear
from .neural import BayesianNeural as BayesianNeural
