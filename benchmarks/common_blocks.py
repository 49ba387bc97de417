"""The blocks that users commonly write, through `BucketingModule.fit`, beside PyTorch.

Both sides get the same batches of 32 and the same Adam with clipping, and are timed in steady
state. `--steps` also compares the held-out loss after so many steps. It needs Penn Treebank, and
SST-2 as sst2.train.tsv and sst2.dev.tsv, with a sentence, a tab and 0 or 1 on each line."""

from benchmarks import harness
from benchmarks.block_work import BLOCKS

_OURS, _PEER = "benchmarks.gluon_blocks", "benchmarks.peers.pytorch_blocks"
# For each block, the choices of linear layers on oneDNN that make a difference to PyTorch.
_ONEDNN = {
    "transformer": ["none", "output", "all"],
    "bert": ["none", "all"],
    "cnn": ["none"],
}


def compare_speed(corpora: str, blocks: list[str], bucket_width: int, rounds: int) -> None:
    rows = []
    for block in blocks:
        work = {"corpora": corpora, "block": block, "bucket_width": bucket_width}
        contestants = {"ours": (f"{_OURS}:training", work)}
        for onednn in _ONEDNN.get(block, ["none", "output"]):
            contestants[onednn] = f"{_PEER}:training", work | {"onednn": onednn}
        # Long enough to meet most shapes, and to pass the check that follows the 16th step.
        warm_up = 25 if block == "gnmt" else 10
        figures = harness.steady_rates(contestants, rounds, warm_up=warm_up)
        ours = figures.pop("ours")
        onednn, peer = max(figures.items(), key=lambda item: item[1]["rate"])
        rates = [f"{side['rate']:,.0f}" for side in (ours, peer)]
        peaks = [f"{side['peak_mb']:,.0f}" for side in (ours, peer)]
        rows.append([block, *rates, f"{ours['rate'] / peer['rate']:.2f}x", onednn, *peaks])
    header = ["Block", "Tokens/s", "PyTorch", "Our lead", "On oneDNN", "Peak MB", "PyTorch's"]
    harness.print_table(header, rows)


def compare_learning(corpora: str, blocks: list[str], steps: int, seed: int) -> None:
    rows = []
    for block in blocks:
        work = {"corpora": corpora, "block": block, "steps": steps, "seed": seed}
        results = [harness.isolated(f"{side}:learned", **work) for side in (_OURS, _PEER)]
        rows.append([block, *(f"{result['loss']:.3f}" for result in results)])
    harness.print_table(["Block", "Held-out loss", "PyTorch's"], rows)


def main() -> None:
    parser = harness.parser(__doc__, rounds=15)
    parser.add_argument("--blocks", nargs="+", choices=BLOCKS, default=BLOCKS)
    parser.add_argument("--bucket-width", type=int, default=1)
    parser.add_argument("--steps", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.rounds:
        compare_speed(arguments.corpora, arguments.blocks, arguments.bucket_width, arguments.rounds)
    if arguments.steps:
        compare_learning(arguments.corpora, arguments.blocks, arguments.steps, arguments.seed)


if __name__ == "__main__":
    main()
