"""One description of a Transformer (spec.py), and its packed, Gluon and ONNX forms."""
