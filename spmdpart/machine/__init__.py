"""Hardware profiles, and the one model of time and memory."""

from spmdpart.machine.fusion import fused_values
from spmdpart.machine.hardware import Hardware
from spmdpart.machine.memory import Timeline, lasting_values
from spmdpart.machine.target import Target
from spmdpart.machine.timing import Timing, Work, added, node_time, node_times, step_time, update_time
