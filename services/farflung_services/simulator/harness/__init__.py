"""Whole runs on virtual time: the real learners, synchronizers and ledger, over a store and a bus in memory.

    with World(parse_settings({"sync_every": 20})) as world:
        world.start("a", Learner(model, optimizer, train, step_s=0.1, tokens=512), Link(latency_s=0.05))
        world.start("sync", SynchronizerProgram())
        world.run(60)
        world.commits()

`world` is the place to start reading. The same seed and the same calls give the same run, to the byte.
"""
