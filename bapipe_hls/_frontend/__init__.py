"""Reading ONNX files into layers, and writing trained values back."""
