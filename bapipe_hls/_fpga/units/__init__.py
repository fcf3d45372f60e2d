"""The units of the engine. Each module has one unit's lowering, its cycles and its resources."""
