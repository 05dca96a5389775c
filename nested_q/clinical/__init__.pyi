from ._cohort import Cohort as Cohort
from ._mimic import read_mimic as read_mimic
from ._simulated import simulate as simulate
from ._simulated import simulated_value as simulated_value
