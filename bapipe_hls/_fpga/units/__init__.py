"""The units of the engine.

`array`, `vector`, `lookup`, `movers` and `memories` each have one unit's lowering, cycles and
resources, and mirror the header of the same name in `templates/engine`. `engine` adds them up.
`cursors` and `parts` have what they share: nests of loops, and the cost of each small part.

A pipelined loop is modelled as its iterations plus its depth. The checked emulation counts the same
cycles by running the loops, and `bapipe verify` holds the two equal.
"""
