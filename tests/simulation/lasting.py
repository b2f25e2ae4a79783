"""Faults that do not pass. Under each, the healthy parts must go on committing, and the status must name the cause."""

from contextlib import contextmanager

from farflung.ledger.checkpoints import pin
from farflung.ledger.verify import verify
from farflung.schema import keys
from farflung.schema.control import AdminAction
from farflung.schema.errors import AccessError, UnavailableError
from simulation.cast import LEARNERS, SYNCHRONIZERS, ViolationError


@contextmanager
def refusing(sim, matches, ways=("403",)):
    way = sim.random.choice(ways)

    def rule(process, operation, key):
        if matches(process.name, operation, key):
            if way == "hang":
                process.sleep(15)
            raise (AccessError if way == "403" else UnavailableError)(f"{way} for {key or 'the stream'}")

    sim.faults.rules.append(rule)
    yield way
    sim.faults.rules.remove(rule)


def staying_learner(sim):
    """One that is leaving would come back as a new process, which meets the fault as it joins, or not at all."""
    name = sim.random.choice(LEARNERS)
    sim.world.run_until(lambda: sim.programs[name].joined and not sim.programs[name].leaving, 30)
    return name


def others(learner):
    return [name for name in LEARNERS if name != learner]


def synchronizer_cannot_write(sim):
    name = sim.owner()
    with refusing(sim, lambda who, op, _: who == name and op in ("write", "delete"), ("403", "503")) as way:
        sim.expect(LEARNERS, "synchronizer_problem", name, way)


def synchronizer_cannot_read_contributions(sim):
    name = sim.owner()
    with refusing(sim, lambda who, op, key: who == name and op == "read" and key.startswith("contributions/")):
        sim.expect(LEARNERS, "synchronizer_problem", name, "403")


def synchronizer_cannot_listen(sim):
    name = sim.owner()
    with refusing(sim, lambda who, op, _: who == name and op == "listen"):
        sim.expect(LEARNERS, "slow_path", name, "403")


ON_REDIS = ("listen", "redis")


def redis_is_gone(sim):
    with refusing(sim, lambda who, op, _: op in ON_REDIS, ("403", "503", "hang")):
        sim.expect(LEARNERS)


def the_synchronizers_cannot_reach_redis(sim):
    with refusing(sim, lambda who, op, _: who in SYNCHRONIZERS and op in ON_REDIS, ("503", "hang")):
        sim.expect(LEARNERS)


def a_site_has_only_a_proxy(sim):
    name = sim.random.choice(LEARNERS)
    with refusing(sim, lambda who, op, _: who == name and op in ON_REDIS, ("503", "hang")) as way:
        sim.expect(LEARNERS, "slow_path", f"{name}: ", way)


def the_services_machine_is_lost(sim):
    """Its replacement has an empty Redis, which the learners take a while to find."""
    with refusing(sim, lambda who, op, _: op in ON_REDIS, ("hang",)):
        sim.kill(*SYNCHRONIZERS)
        sim.world.broker.flush()
        sim.world.run(sim.random.uniform(1, 20))
    sim.expect(LEARNERS)


def no_synchronizer_can_write(sim):
    with refusing(sim, lambda who, op, _: who in SYNCHRONIZERS and op == "write"):
        sim.expect((), "synchronizer_problem", "403", critical=True)


def learner_cannot_write(sim):
    name = staying_learner(sim)
    with refusing(sim, lambda who, op, _: who == name and op == "write", ("403", "503")) as way:
        sim.expect(others(name), "learner_problem", f"{name}: ", "uploads", way)


def learner_cannot_download(sim):
    name = staying_learner(sim)
    payloads = ("updates/", "snapshots/")
    with refusing(sim, lambda who, op, key: who == name and op == "read" and key.startswith(payloads)):
        sim.expect(others(name), "learner_problem", f"{name}: ", "downloads", "403")


def one_learners_keys_are_unreadable(sim):
    name = sim.random.choice(LEARNERS)
    with refusing(sim, lambda _, op, key: op == "read" and f".{name}." in key, ("403", "503", "hang")):
        # A takeover waits out several tries of each merged contribution that hangs.
        sim.expect(others(name), "unreadable", f"work of {name}", within_s=600)


def learner_hangs(sim):
    name = staying_learner(sim)
    sim.programs[name].hung = True
    sim.expect(others(name), "learner_stalled", f"training: {name}")
    sim.programs[name].hung = False


def _next_write(sim, prefixes, then):
    """Calls `then` with the key of the next object of a kind, after its write and before anyone can read it."""
    prefix, before, found = sim.random.choice(prefixes), set(sim.world.bucket), []

    def rule(process, operation, key):
        if not found and key.startswith(prefix) and key not in before and key in sim.world.bucket:
            found.append(key)
            then(key)

    sim.faults.rules.insert(0, rule)
    sim.world.run_until(lambda: found, 10)
    sim.faults.rules.remove(rule)


def one_key_is_unreadable(sim):
    forbidden = []
    with refusing(sim, lambda _, op, key: op == "read" and key in forbidden, ("403", "503")):
        _next_write(sim, ("updates/0", "contributions/0"), forbidden.append)
        if sim.random.random() < 0.5:
            sim.kill(*SYNCHRONIZERS)
        sim.expect(LEARNERS)


@contextmanager
def damage(sim):
    """Gives a function that damages an object. It is put right afterwards, so that the last checks can be strict."""
    objects, originals = sim.world.bucket, {}

    def spoil(key):
        at, data = originals.setdefault(key, objects[key])
        objects[key] = (at, data[:-1] + bytes([data[-1] ^ 1]))

    yield spoil
    objects.update({key: original for key, original in originals.items() if key in objects})


def one_object_is_damaged_at_rest(sim):
    sim.owner()  # a damaged record is mended from its owner's memory, so a handover at that moment is a second fault
    with damage(sim) as spoil:
        _next_write(sim, ("updates/0", "contributions/0", "commits/0"), spoil)
        sim.expect(LEARNERS)
        for key in [key for key in sim.world.bucket if key.startswith("snapshots/0000/")]:
            spoil(key)
        sim.kill(*LEARNERS)  # on their return they need a snapshot, and no new round will bring one
        sim.expect(LEARNERS)
    with damage(sim) as spoil:
        control = sim.ledger.record_action(AdminAction(action="weight", name="z", weight=2), "operator")
        spoil(keys.admin_record(control.position))
        sim.kill(*LEARNERS, *SYNCHRONIZERS)  # so nobody has that record in memory
        sim.expect(LEARNERS)


def the_newest_version_is_lost(sim):
    ledger, objects = sim.ledger, sim.world.bucket
    sim.world.run_until(lambda: all(head.generation == ledger.control().generation for head in ledger.heads()), 30)
    pinned = pin(ledger, "sound", "operator").checkpoints["sound"].versions[0]
    sim.world.run_until(lambda: ledger.head(0).version > pinned, 30)
    sim.kill(*SYNCHRONIZERS)
    version = ledger.head(0).version
    kinds = sim.random.choice([keys.PAYLOAD_KINDS, ("commits",)])
    with damage(sim) as spoil:
        for key in list(objects):
            if key.startswith(tuple(f"{kind}/0000/" for kind in kinds)) and keys.version_of(key) == version:
                spoil(key)
        sim.expect((), "fragment_failing", "damaged", "rollback", critical=True)
        if not verify(sim.world.connect()[0]).problems:
            raise ViolationError("verify found no damage")
        ledger.record_action(AdminAction(action="rollback", name="sound"), "operator")
        sim.expect(LEARNERS)


def the_store_is_emptied_and_made_again(sim):
    """The old processes live on beside the new ones, and some sleep through it all, in the middle of a request."""
    old, objects, crossed = sim.all_processes(), sim.world.bucket, set()
    for process in old:
        if sim.random.random() < 0.5:
            process.freeze(sim.random.uniform(1, 8))

    def rule(process, operation, key):
        if process in old and operation == "delete" and key in objects and key not in crossed:
            raise ViolationError(f"{process.name} of the deleted run deleted {key} of the new one")
        if process in old and operation == "write" and key not in objects:
            crossed.add(key)

    sim.start_again()
    sim.faults.rules.append(rule)
    sim.expect(LEARNERS)
    if not sim.world.run_until(lambda: all(process.dead for process in old), 30):
        raise ViolationError("a process outlived its run")
    sim.faults.rules.remove(rule)
    run = sim.ledger.manifest.run.encode()
    if left := [key for key in crossed if key in objects and run not in objects[key][1]]:
        raise ViolationError(f"the deleted run left {left[0]} in the new one")


def a_copy_starts_on_the_same_bus(sim):
    copy = {key: (sim.world.now, data) for key, (_, data) in sim.world.bucket.items()}
    ledger, _ = sim.world.connect(copy)
    ledger.record_action(AdminAction(action="set", settings={"quorum": 1}), "operator")
    before = ledger.head(0).version
    processes = sim.launch_on(copy, "s1", "a", tokens=10**6)
    sim.expect(LEARNERS)
    if not sim.world.run_until(lambda: ledger.head(0).version > before + 1, 30):
        raise ViolationError("the copy does not commit")
    if sim.status().tokens >= 10**6:
        raise ViolationError("the run took its copy's token count")
    for process in processes:
        process.kill()


FAULTS = (
    synchronizer_cannot_write,
    synchronizer_cannot_read_contributions,
    synchronizer_cannot_listen,
    no_synchronizer_can_write,
    learner_cannot_write,
    learner_cannot_download,
    one_learners_keys_are_unreadable,
    learner_hangs,
    one_key_is_unreadable,
    one_object_is_damaged_at_rest,
    the_newest_version_is_lost,
    the_store_is_emptied_and_made_again,
    a_copy_starts_on_the_same_bus,
    redis_is_gone,
    the_synchronizers_cannot_reach_redis,
    a_site_has_only_a_proxy,
    the_services_machine_is_lost,
)
