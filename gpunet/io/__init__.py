"""Model files, ONNX export, and writing files safely."""
