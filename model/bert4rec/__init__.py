"""The BERT4Rec network: its configuration, PyTorch module and ONNX encoder."""
