"""Random training programs: Hypothesis draws the model and the loop, and a seed routes each rank in each step."""

import contextlib
from dataclasses import dataclass

import torch
import torch.distributed as dist
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import gradpatch
from gradpatch.engines.ddp import bucket as buckets
from gradpatch.engines.ddp import plan
from support.collectives import record_collectives
from support.reference import AVERAGES, WIDTH, Layers, Training, size_of


def own_hook(group, bucket):
    """As far as gradpatch knows, it may keep state."""
    return allreduce_hook(group, bucket)


@dataclass
class Block:
    kind: str  # plain, reentrant, nonreentrant, nested or sparse
    weights_of: int  # Blocks with the same number share their weights.
    use: tuple[float, float]  # How often it runs, in the first and in the second phase.
    detach: float
    frozen: frozenset[int]  # The steps in which it is frozen.


@dataclass
class Program:
    seed: int
    ranks: int
    steps: int
    average: str
    blocks: list[Block]
    models: int
    models_share_blocks: bool
    shuffled: bool
    ignore_output: float
    drop: float
    passes: list[bool]  # Before the last one: whether each runs under no_sync.
    set_to_none: bool
    buffers: bool
    bucket_cap_mb: float
    ddp_flag: str | None
    comm_hook: str | None
    overlap: bool
    weights: list[float] | None  # What each pass draws its batch weight from.
    large_elements: int
    broadcast_bytes: int  # These models are tiny, so the sizes that are worth lending and a broadcast are drawn too.

    def training(self, group=None):
        torch.manual_seed(self.seed)
        modules = nn.ModuleList(self._module() for _ in range(self.models))
        if self.models_share_blocks:
            for name in ("layer0", "layer1", "table"):
                setattr(modules[-1], name, getattr(modules[0], name))
        return Training(
            modules,
            self._step,
            ranks=self.ranks,
            steps=self.steps,
            wrap=lambda modules, options: nn.ModuleList(self._wrap(module, options, group) for module in modules),
            set_to_none=self.set_to_none,
            seed=self.seed,
        )

    def _module(self):
        layers = " ".join(f"layer{number}" for number in range(4))
        module = Layers(f"stem {layers} main spare", table=nn.Embedding(6, WIDTH, sparse=True))
        if self.buffers:
            module.register_buffer("statistics", torch.zeros(2))
        for block in self.blocks:
            self._weights(module, block).requires_grad_(0 not in block.frozen)
        return module

    def _wrap(self, module, options, group):
        buckets._LARGE_ELEMENTS = self.large_elements
        plan._LEAST_BROADCAST_BYTES = self.broadcast_bytes
        flags = {self.ddp_flag: True} if self.ddp_flag else {}
        model = DistributedDataParallel(module, process_group=group, bucket_cap_mb=self.bucket_cap_mb, **flags)
        if self.comm_hook:
            model.register_comm_hook(group, allreduce_hook if self.comm_hook == "torchs" else own_hook)
        return gradpatch.patch(model, overlap=self.overlap, **options)

    @staticmethod
    def _weights(module, block):
        return module.table if block.kind == "sparse" else getattr(module, f"layer{block.weights_of}")

    def _step(self, turn):
        for module in turn.module:
            for block in self.blocks:
                self._weights(module, block).requires_grad_(turn.step not in block.frozen)
        for local in [*self.passes, False]:
            with turn.no_sync() if local else contextlib.nullcontext():
                self._pass(turn)

    def _pass(self, turn):
        dropped, shares = turn.chance(self.drop), self.models > 1 and self.models_share_blocks
        weight = turn.random.choice(self.weights) if self.weights and not shares else None
        if dropped and turn.chance(0.5):
            return turn.backward(None, explicit=True, weight=weight)
        x, loss = turn.batch(), 0
        for model in turn.model:
            x, spare = model(self._route, turn, x.detach() if turn.chance(self.ignore_output / 2) else x)
            loss = loss + (0 if turn.chance(self.ignore_output) else size_of(spare))
        turn.backward(None if dropped else loss + size_of(x), explicit=dropped or turn.chance(0.2), weight=weight)

    def _route(self, module, turn, x):
        x = module.stem(x)
        for block in turn.random.sample(self.blocks, len(self.blocks)) if self.shuffled else self.blocks:
            if turn.chance(block.use[2 * turn.step >= self.steps]):
                y = self._run(block, self._weights(module, block), turn, x)
                x = x + (y.detach() if turn.chance(block.detach) else y)
        return module.main(x), module.spare(x)

    @staticmethod
    def _run(block, layer, turn, x):
        if block.kind == "sparse":
            return layer(torch.tensor([turn.random.randrange(6) for _ in x]))
        if block.kind == "nested":
            return checkpoint(lambda y: layer(checkpoint(layer, y, use_reentrant=True)), x, use_reentrant=True)
        return layer(x) if block.kind == "plain" else checkpoint(layer, x, use_reentrant=block.kind == "reentrant")


groups = {}


def make_groups(rank):
    groups.update((size, dist.new_group(list(range(size)))) for size in range(2, dist.get_world_size() + 1))


def train_and_record(program, expected, rank):
    """Run one rank's part against the expected gradients, and return its collectives."""
    log, group = record_collectives(), groups[program.ranks]
    program.training(group).train(rank, program.average, [list(map(from_numpy, row)) for row in expected], group)
    return log


def to_numpy(gradient):
    """Pickling tensors would take longer than training on them."""
    return None if gradient is None else (gradient.to_dense().numpy(), gradient.is_sparse)


def from_numpy(sent):
    return None if sent is None else torch.tensor(sent[0]).to_sparse(1) if sent[1] else torch.tensor(sent[0])


_rates = st.sampled_from([1.0, 0.9, 0.5, 0.15, 0.0])
_mishaps = st.sampled_from([0.0, 0.0, 0.25, 0.7])
_blocks = st.builds(
    Block,
    kind=st.sampled_from(["plain", "reentrant", "nonreentrant", "nested", "sparse"]),
    weights_of=st.integers(0, 3),
    use=st.tuples(_rates, _rates),
    detach=_mishaps,
    frozen=st.sampled_from([frozenset(), frozenset(), frozenset(range(3)), frozenset(range(2, 6)), frozenset({1, 4})]),
)
programs = st.builds(
    Program,
    seed=st.integers(0, 2**31),
    ranks=st.sampled_from([2, 2, 2, 2, 3, 3, 4]),
    steps=st.sampled_from([3, 5, 5, 5, 9, 17]),  # The plan is reviewed after 1, 2, 4, 8 and 16 synchronisations.
    average=st.sampled_from(AVERAGES),
    blocks=st.lists(_blocks, min_size=1, max_size=5),
    models=st.sampled_from([1, 1, 1, 2]),
    models_share_blocks=st.booleans(),
    shuffled=st.booleans(),
    ignore_output=_mishaps,
    drop=_mishaps,
    passes=st.sampled_from([[], [], [], [True], [False], [False, True]]),
    set_to_none=st.booleans(),
    buffers=st.booleans(),
    bucket_cap_mb=st.sampled_from([1e-5, 3e-4, 1e-3, 1e-3, 25]),
    ddp_flag=st.sampled_from([None, "find_unused_parameters", "static_graph", *["gradient_as_bucket_view"] * 2]),
    comm_hook=st.sampled_from([None, None, None, "torchs", "own"]),
    overlap=st.sampled_from([True, True, True, False]),
    weights=st.sampled_from([None, None, [1, 2, 40], [0, 0, 3, 7], [0, 1e-3, 0.7, 2**53]]),
    large_elements=st.sampled_from([1, WIDTH + 1, 1 << 13]),
    broadcast_bytes=st.sampled_from([1, 400, 1 << 20]),
)
