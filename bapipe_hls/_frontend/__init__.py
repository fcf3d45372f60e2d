"""Reads an ONNX file into a graph of layers, and writes trained values back.

`model.load` reads the file. `source` mends what its exporter changed. `tracing` follows its nodes,
with a reader from `readers` for each. `importer.import_graph` runs those steps and gives the graph.
"""
