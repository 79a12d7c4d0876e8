"""The primitive ops, by family. `spmdpart.ir.op.Op` says what each defines. Only those that passes name stand here."""

from spmdpart.ir.ops.attention import Attending, Attention, AttentionGrad
from spmdpart.ir.ops.collectives import AllGather, AllReduce, AllToAll, Collective, DeviceIndex, OwnTile, ReduceScatter
from spmdpart.ir.ops.constants import Constant, Iota
from spmdpart.ir.ops.control import After, Distinct, Grad, GradientOf, Marker, Pipeline, Scan, Shard, StopGradient
from spmdpart.ir.ops.einsum import Einsum
from spmdpart.ir.ops.elementwise import Cast, Elementwise, Random
from spmdpart.ir.ops.indexing import Gather, Indexed, Scatter, ScatterAdd, along
from spmdpart.ir.ops.ordering import Argmax, Argsort, TopK
from spmdpart.ir.ops.packed import BlockRows, BlockTiles, RowLoop
from spmdpart.ir.ops.pipelining import AddAt, EnterStage, GateGradient, Handoff, LeaveStage, Pick, Restack
from spmdpart.ir.ops.rearrange import Rearrange
from spmdpart.ir.ops.reduce import Cumsum, Reduce
from spmdpart.ir.ops.routing import Combine, Dispatch, Routed, RowDots
from spmdpart.ir.ops.shape import Broadcast, Reshape, Transpose
