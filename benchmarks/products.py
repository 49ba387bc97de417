"""Our AVX2 product beside OpenBLAS's, on the shapes of a 2 x 200 step and on a large square."""

import statistics
from functools import partial

import numpy as np

from benchmarks import harness, sgemm
from lmbucket.kernels.dense import matrix_product

SHAPES = {
    "Logits of a chunk": (704, 200, 512),
    "Input projection": (704, 200, 800),
    "Weight gradient": (800, 704, 200),
    "Square": (2048, 2048, 2048),
}


def main() -> None:
    rounds, rows = harness.parser(__doc__).parse_args().rounds * 7, []
    for name, (m, k, n) in SHAPES.items():
        a, b = np.random.default_rng(0).random((2, max(m, k, n) ** 2), np.float32)
        # The transposes are those of the step.
        a = a[: m * k].reshape(k, m).T if "gradient" in name else a[: m * k].reshape(m, k)
        b = b[: k * n].reshape(k, n) if "gradient" in name else b[: k * n].reshape(n, k).T
        multiply = partial(matrix_product, a, b, np.empty((m, n), np.float32))
        runs = [[sgemm.seconds(multiply, build) for build in sgemm.BUILDS] for _ in range(rounds)]
        blas, ours = (
            2 * m * k * n / statistics.median(own) / 1e9 for own in zip(*runs, strict=True)
        )
        rows.append([name, f"{m} x {k} x {n}", f"{blas:.0f}", f"{ours:.0f}", f"{ours / blas:.2f}x"])
    harness.print_table(["Product", "Shape", "OpenBLAS, GFLOP/s", "Ours", "Ratio"], rows)


if __name__ == "__main__":
    main()
