"""Any Gluon block's graph, run with the C kernels in place of some of its operators.

The words that these modules share:

- A *node* is an operator or a variable, known by its number. An *entry* is one output of a node,
  and the graph's own outputs are its *heads*. These are MXNet's words (`graph.py`).
- A *row* of an array is one vector along its last axis: as a rule, one token's.
- To *swap* an operator is to run a kernel in its place (`swaps/`). A *stock* operator is one
  that is not swapped.
- A `Program` is a graph at one set of shapes, as a list of *steps* (`program.py`). A step is a
  swapped operator, a *segment* of stock operators (`segment.py`), or one cheap stock operator in
  NumPy (`numpy_steps.py`).
- A `Flow` holds the values and gradients of one pass through the steps (`flow.py`). An entry is
  *learned* if it needs a gradient, like a tensor with `requires_grad` in PyTorch.
- A row is *wanted* if a real label depends on it. The kernels skip the others (`padding.py`).
- A *control* is an input of lengths or a mask, whose values say which rows an operator reads.
"""
