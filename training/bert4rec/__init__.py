"""BERT4Rec training: masking, loss, optimizers and ONNX export."""
